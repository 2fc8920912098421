"""CIDEr-D (Vedantam, Zitnick and Parikh, 2015), as the COCO evaluation server computes it."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

Words = Sequence[str]
_Gram = tuple[str, ...]
_ORDERS = range(1, 5)
_LENGTH_SIGMA = 6.0


def scoring_words(caption: str) -> list[str]:
    """Split at spaces, and drop the punctuation around each word."""
    words = []
    for word in caption.lower().split():
        punctuation = "".join(c for c in word if unicodedata.category(c).startswith("P"))
        words.append(word.strip(punctuation))
    return [word for word in words if word]


def cider_d(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> float:
    """The mean over images, from 0 to 10. Word rarity is measured on these references."""
    images_with = Counter(
        gram
        for texts in references
        for gram in {gram for text in texts for n in _ORDERS for gram in _grams(text, n)}
    )

    def vectors(text: Words) -> list[dict[_Gram, float]]:
        return [
            {
                gram: count * math.log(len(references) / max(1, images_with[gram]))
                for gram, count in _grams(text, n).items()
            }
            for n in _ORDERS
        ]

    def score(candidate: Words, texts: Sequence[Words]) -> float:
        own = vectors(candidate)
        return fmean(
            fmean(map(_clipped_cosine, own, vectors(text)))
            * math.exp(-((len(candidate) - len(text)) ** 2) / (2 * _LENGTH_SIGMA**2))
            for text in texts
        )

    return 10 * fmean(score(*pair) for pair in zip(candidates, references, strict=True))


def _grams(words: Words, n: int) -> Counter[_Gram]:
    return Counter(tuple(words[start : start + n]) for start in range(len(words) - n + 1))


def _clipped_cosine(candidate: dict[_Gram, float], reference: dict[_Gram, float]) -> float:
    norms = math.hypot(*candidate.values()) * math.hypot(*reference.values())
    overlap = sum(
        min(candidate.get(gram, 0), weight) * weight for gram, weight in reference.items()
    )
    return overlap / norms if norms else 0.0
