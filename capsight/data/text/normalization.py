"""Caption normalisation and mirroring."""

import re
import unicodedata

from capsight.config.schema import AccentRule

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_SIDE = re.compile(r"\b(left|right)\b", re.IGNORECASE)


def normalize_caption(caption: str, strip_accents: AccentRule) -> str:
    """Lower-case, with single spaces, and without accents where the rule says so."""
    if not caption.isascii():
        caption = _without_accents(caption, strip_accents)
    return " ".join(_CONTROL.sub(" ", caption).lower().split())


def _without_accents(text: str, rule: AccentRule) -> str:
    if rule == "all":
        return "".join(c for c in unicodedata.normalize("NFKD", text) if not _is_mark(c))
    text = unicodedata.normalize("NFC", text)
    if rule == "none":
        return text
    kept, on_latin = [], False
    for character in text:
        if not _is_mark(character):
            on_latin = "LATIN" in unicodedata.name(character, "")
        # In Hindi, Thai or Japanese, marks are part of the spelling.
        kept.append(_without_accents(character, "all") if on_latin else character)
    return "".join(kept)


def _is_mark(character: str) -> bool:
    return unicodedata.combining(character) != 0


def mirror_caption(caption: str) -> str:
    """Swap the whole words "left" and "right"."""
    return _SIDE.sub(lambda side: "right" if side[0].lower() == "left" else "left", caption)
