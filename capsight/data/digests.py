"""Short digests of content."""

import hashlib


def content_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def image_key(content: bytes, digest: int | None = None) -> int:
    """Names an image in the feature cache. Its length tells a shrunk copy from the original."""
    return ((digest or content_digest(content)) + len(content)) % 2**63
