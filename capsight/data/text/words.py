"""Words, also in scripts that put no spaces between them."""

import regex

# Chinese and Japanese, and the scripts that need a dictionary to break a line, such as Thai.
_UNSPACED = regex.compile(r"(?=[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Line_Break=SA}])\X")
_TIBETAN_SYLLABLE_END = "\u0f0b"


def spaced(text: str) -> str:
    """The text, with spaces around each character of such a script, which keeps its marks."""
    if text.isascii():
        return text
    return _UNSPACED.sub(r" \g<0> ", text).replace(_TIBETAN_SYLLABLE_END, " ")


def count_words(text: str) -> int:
    """Two such characters count as a word."""
    written = len(text.split())
    return written + (len(spaced(text).split()) - written) // 2
