"""CIDEr-D, BLEU and ROUGE-L, as the COCO evaluation server computes them."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import or_
from statistics import fmean

Words = Sequence[str]
_Gram = tuple[str, ...]
_ORDERS = range(1, 5)
_LENGTH_SIGMA = 6.0
_ROUGE_BETA = 1.2


def cider_d(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> list[float]:
    """Each image's CIDEr-D, from 0 to 10. Word rarity is measured on these references."""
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
        candidate_vectors = vectors(candidate)
        return fmean(
            fmean(map(_clipped_cosine, candidate_vectors, vectors(text)))
            * math.exp(-((len(candidate) - len(text)) ** 2) / (2 * _LENGTH_SIGMA**2))
            for text in texts
        )

    return [10 * score(*pair) for pair in zip(candidates, references, strict=True)]


def _grams(words: Words, n: int) -> Counter[_Gram]:
    return Counter(tuple(words[start : start + n]) for start in range(len(words) - n + 1))


def _clipped_cosine(candidate: dict[_Gram, float], reference: dict[_Gram, float]) -> float:
    norms = math.hypot(*candidate.values()) * math.hypot(*reference.values())
    overlap = sum(
        min(candidate.get(gram, 0), weight) * weight for gram, weight in reference.items()
    )
    return overlap / norms if norms else 0.0


def bleu(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> list[float]:
    """BLEU-1 to 4 of the whole corpus, against each image's reference of the closest length."""
    matched, written, wanted = Counter[int](), Counter[int](), 0
    for candidate, texts in zip(candidates, references, strict=True):
        wanted += min((abs(len(text) - len(candidate)), len(text)) for text in texts)[1]
        for n in _ORDERS:
            grams = _grams(candidate, n)
            matched[n] += (grams & reduce(or_, (_grams(text, n) for text in texts))).total()
            written[n] += grams.total()
    brevity = math.exp(min(0, 1 - wanted / written[1])) if written[1] else 0.0
    # The server's own guards against zero, which show in the result when nothing matches.
    precisions = [(matched[n] + 1e-15) / (written[n] + 1e-9) for n in _ORDERS]
    return [brevity * math.prod(precisions[:n]) ** (1 / n) for n in _ORDERS]


def rouge_l(candidate: Words, references: Sequence[Words]) -> float:
    shared = [(_longest_common(candidate, text), len(text)) for text in references if text]
    if not any(length for length, _ in shared):
        return 0.0
    precision = max(length for length, _ in shared) / len(candidate)
    recall = max(length / total for length, total in shared)
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def _longest_common(first: Words, second: Words) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for place, other in enumerate(second):
            row.append(above[place] + 1 if word == other else max(above[place + 1], row[-1]))
    return row[-1]
