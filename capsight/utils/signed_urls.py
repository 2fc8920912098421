"""Signed URLs. A URL is known by its query too, but never by the credentials in that query.

The signature of a dataset's URL is kept in its user's home, outside every repository.
"""

import hashlib
import os
import re
from functools import lru_cache
from pathlib import Path

from capsight.utils.files import write_atomically

VARIABLE = "CAPSIGHT_SIGNED_URLS"
"""Signed URLs, separated by spaces, for a machine on which they were never given."""
_URL_WITH_QUERY = re.compile(r"""https?://[^\s?"'<>]+\?[^\s"'<>]*[^\s"'<>.,:;)\]}]""")
_CREDENTIAL = re.compile(
    r"x-(amz|goog|oss|cos)-.+|q-(sign-.+|ak|key-time|header-list|url-param-list|signature)"
    r"|(aws|oss)accesskeyid|googleaccessid|key-pair-id|temp_url_(sig|expires)|signature|sig|hmac"
    r"|(access|auth|security)[_-]?token|api[_-]?key|authorization|password|secret"
    r"|hdn(ts|ea)|__token__"
)
# Beside each kind of signature, these are its terms: S3's and CloudFront's, then Azure's.
_TERMS = {
    "signature": re.compile("expires|policy|keyname|urlprefix"),
    "sig": re.compile("s[vprtesi]|s(pr|ip|rt|es|dd)|sk(oid|tid|[tesv])|s(a|u|du)oid|scid"),
}
_ID_OR_CREDENTIAL = ("token", "key", "auth")
_SHORTEST_CREDENTIAL, _HIDDEN = 16, "hidden-"


def unsigned(url: str) -> str:
    """A URL without its credentials. A value that may be an id is replaced by its digest."""
    address, _, query = url.partition("?")
    if not query or not address.startswith(("http://", "https://")):
        return url
    parts = [part.partition("=") for part in query.split("&")]
    # Some sites number their images by `sig`.
    credentials = {
        name.lower()
        for name, _, value in parts
        if _CREDENTIAL.fullmatch(name.lower()) and not (name == "sig" and value.isdigit())
    }
    terms, kept = [_TERMS[name] for name in credentials & _TERMS.keys()], []
    for name, equals, value in parts:
        lower = name.lower()
        if lower in credentials or any(pattern.fullmatch(lower) for pattern in terms):
            continue
        is_long = len(value) >= _SHORTEST_CREDENTIAL and not value.startswith(_HIDDEN)
        if lower in _ID_OR_CREDENTIAL and is_long:
            value = _HIDDEN + _digest(value)[:16]
        kept.append(name + equals + value)
    return f"{address}?{'&'.join(kept)}" if kept else address


def without_token(url: str) -> str:
    """An unsigned URL without the digest of its `token`, which changes when it is signed again."""
    return re.sub(rf"(?i)(?<=[?&]token=){_HIDDEN}\w+", "", url)


def without_signatures(text: str) -> str:
    return _URL_WITH_QUERY.sub(lambda found: unsigned(found[0]), text)


def remember_signature(url: str) -> str:
    """Stores a signature, and returns the unsigned URL. `signed` restores it."""
    if (plain := unsigned(url)) != url:
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(_folder() / _digest(plain), url.encode())
    return plain


def remember_signatures(text: str) -> str:
    """`remember_signature` for each URL in a text."""
    return _URL_WITH_QUERY.sub(lambda found: remember_signature(found[0]), text)


def signed(url: str) -> str:
    """The URL with the signature that it was last given with, if it has none itself."""
    if given := _in_environment(os.environ.get(VARIABLE, "")).get(url):
        return given
    try:
        return (_folder() / _digest(url)).read_text("utf-8")
    except OSError:
        return url


@lru_cache(1)
def _in_environment(urls: str) -> dict[str, str]:
    return {unsigned(url): url for url in urls.split()}


def _folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "capsight", "signed-urls")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
