"""Keeps credentials out of messages, logs and stored files."""

import os
import re
from urllib.parse import urlsplit

from capsight.utils.signed_urls import without_signatures

# At the end of a word: TOKENIZER_DIR and MAX_TOKENS hold no token.
_SECRET_NAME = re.compile(
    r"(PASSWORD|PASSWD|SECRET(S|KEY)?|TOKEN|API_?KEY|ACCESS_KEY|AUTH_STRING|CREDENTIALS?)(?![A-Z])"
)
# As in HF_TOKEN_PATH, which says where a secret is.
_NAMES_A_PLACE = re.compile(r"_(DIR|FOLDER|FILE|PATH|HOME|ROOT)$")
_SHORTEST_SECRET = 8


def without_credentials(uri: str) -> str:
    parts = urlsplit(uri)
    if not parts.netloc:
        return uri
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def without_secrets(text: str) -> str:
    """Hides passwords and signatures in URLs, and the values of the environment's credentials."""
    text = re.sub(r"(?<=://)[^\s/@:]*:[^\s/@]+@", "***@", without_signatures(text))
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and _is_secret(name.upper(), value):
            text = text.replace(value, "***")
    return text


def _is_secret(name: str, value: str) -> bool:
    is_place = _NAMES_A_PLACE.search(name) or (os.path.isabs(value) and os.path.exists(value))
    return bool(_SECRET_NAME.search(name)) and not is_place
