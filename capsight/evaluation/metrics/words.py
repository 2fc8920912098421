"""Splits a caption into words much as the COCO server's Penn Treebank tokenizer does."""

import re
import unicodedata

from capsight.data.text.words import spaced

_CLITIC = re.compile(r"(?<=\w)(n't|'s|'re|'ve|'ll|'d|'m)\b")
_APART = re.compile(r"[;!?\"“”]|(?<!\d)[,:]|[,:](?!\d)|\.{2,}|--")
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-"}
_KEPT = {"n't", "'s", "'re", "'ve", "'ll", "'d", "'m", "&", "#", "%", *_BRACKETS.values()}


def scoring_words(caption: str) -> list[str]:
    """Lower case, clitics apart, and no punctuation but what the server keeps."""
    text = _APART.sub(" ", spaced(caption).lower().replace("\u2019", "'"))
    text = re.sub(r"[()\[\]]", lambda bracket: f" {_BRACKETS[bracket[0]]} ", text)
    text = _CLITIC.sub(r" \1", re.sub(r"\bcannot\b", "can not", text))
    words = (word.rstrip(".") for word in text.split())
    return [bare for word in words if (bare := word if word in _KEPT else _unpunctuated(word))]


def _unpunctuated(word: str) -> str:
    return word.strip("".join(c for c in word if unicodedata.category(c).startswith("P")))
