"""What some texts look like: sentences, labels, or something that describes no image."""

import re
from collections.abc import Callable, Sequence
from statistics import median

from capsight.data.images import has_image_suffix
from capsight.data.text.words import count_words

_MOST = 0.8
_LOOKED_AT = 2000
_KINDS: dict[str, Callable[[str], object]] = {
    "dates": re.compile(
        r"(\d{4}[-/:.]\d\d?[-/:.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}"
        r"|\d\d? [A-Z][a-z]{2,8},? \d{4}|[A-Z][a-z]{2,8} \d\d?, \d{4})([T ][\d:.,+ -]+[A-Z]{0,3})?"
    ).fullmatch,
    "numbers": re.compile(r"(?=\D*\d)[-+\d\s.,;%eE()\[\]]+").fullmatch,
    "boxes": re.compile(r"\S+([\s,]+-?\d+(\.\d+)?){4,}").fullmatch,
    "JSON": re.compile(r"""\[?\s*\{\s*["'].*\}\s*\]?""", re.DOTALL).fullmatch,
    "URLs": re.compile(r"\w+://\S+").fullmatch,
    "file names": has_image_suffix,
    "ids": re.compile(r"(?=\D*\d)[\w.:#/+=-]+", re.ASCII).fullmatch,
}


def looks_like(texts: Sequence[str]) -> str | None:
    """What nearly all of them are, if that is nothing that a caption would be."""
    # Only their ends matter, and a pattern must not be run over megabytes.
    ends = [t if len(t) <= 200 else t[:100] + t[-100:] for t in texts[:_LOOKED_AT] if t]
    if not ends:
        return None
    kinds = [next((kind for kind, fits in _KINDS.items() if fits(text)), None) for text in ends]
    found = list(filter(None, kinds))
    return max(_KINDS, key=found.count) if len(found) >= _MOST * len(ends) else None


def usual_length(texts: Sequence[str]) -> float:
    """The usual caption's length in words."""
    return median([count_words(text[:1000]) for text in texts if text] or [0])


def are_repeated(texts: Sequence[str]) -> bool:
    filled = list(filter(None, texts))
    return len(filled) >= 4 and 2 * len(set(filled)) <= len(filled)
