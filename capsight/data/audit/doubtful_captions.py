"""Scores how badly each caption fits its image, by a model that has not seen that image.

The model is a canonical correlation between image features and the captions' TF-IDF, which needs
no text encoder, and so works in any language.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capsight.utils.vectors import Rows, Vectors, unit

FEWEST_IMAGES = 100
_FOLDS, _TEXT_WIDTH, _MOST_FITTED, _MOST_TERMS = 10, 384, 50_000, 4096
_RIDGE = 0.1
_LEAST_PRECISION = 0.8


class CaptionScores(NamedTuple):
    doubt: Vectors
    """One less each caption's fit, a cosine. About 1 for a random caption."""
    is_doubtful: NDArray[np.bool_]


def score_captions(
    features: Vectors, texts: Sequence[str], images: Rows, groups: Rows
) -> CaptionScores:
    """`images` is each text's row of `features`. Rows of one of the `groups` share a fold."""
    random, words = np.random.default_rng(0), _text_vectors(texts)
    features, words = unit(features) - unit(features).mean(axis=0), words - words.mean(axis=0)
    folds = (random.permutation(groups.max() + 1) % _FOLDS)[groups][images]
    is_fitted = random.random(len(texts)) < _MOST_FITTED / len(texts)
    fitted = np.hstack([features[images[is_fitted]], words[is_fitted]])
    whole, width = fitted.T @ fitted, features.shape[1]
    fits, random_fits = np.zeros((2, len(texts)), np.float32)
    for fold in np.unique(folds):
        held, rows = fitted[folds[is_fitted] == fold], np.flatnonzero(folds == fold)
        of_images, of_words = _canonical(whole - held.T @ held, width)
        seen, said = unit(features[images[rows]] @ of_images), unit(words[rows] @ of_words)
        fits[rows], random_fits[rows] = _fits(seen, said, images[rows], random.permutation(said))
    return CaptionScores(1 - fits, fits <= _cutoff(fits, random_fits))


def _fits(
    seen: Vectors, said: Vectors, images: Rows, strangers: Vectors
) -> tuple[Vectors, Vectors]:
    """How each caption, and a random one in its place, fits its image and its fellow captions."""
    _, places, counts = np.unique(images, return_inverse=True, return_counts=True)
    np.add.at(sums := np.zeros((len(counts), said.shape[1]), np.float32), places, said)
    expected = (seen + np.where(counts[places, None] > 1, unit(sums[places] - said), seen)) / 2
    fits, random_fits = ((expected * texts).sum(axis=1) for texts in (said, strangers))
    # Captions that are all another image's agree with one another, but not with this image.
    together = (seen * sums[places]).sum(axis=1) / counts[places]
    return np.minimum(fits, together), random_fits


def _text_vectors(texts: Sequence[str]) -> Vectors:
    # Only here, since scikit-learn is slow to import.
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.utils.extmath import randomized_svd

    from capsight.data.text.words import spaced

    distinct, places = np.unique(np.array(texts, object), return_inverse=True)
    weighting = TfidfVectorizer(
        token_pattern=r"\w+|\S", max_features=_MOST_TERMS, sublinear_tf=True, dtype=np.float32
    )
    terms = weighting.fit_transform(map(spaced, distinct))
    some = terms[:: max(1, len(distinct) // _MOST_FITTED)]
    topics = randomized_svd(some, min(_TEXT_WIDTH, *some.shape), n_iter=2, random_state=0)[2]
    return (terms @ topics.T)[places]


def _canonical(moments: Vectors, width: int) -> tuple[Vectors, Vectors]:
    """The two projections under which images and their captions agree most."""

    def whitening(covariance: Vectors) -> Vectors:
        variances, axes = np.linalg.eigh(covariance)
        return axes / np.sqrt(variances.clip(min=0) + _RIDGE * variances.mean() + 1e-6)

    first, second = whitening(moments[:width, :width]), whitening(moments[width:, width:])
    left, correlations, right = np.linalg.svd(first.T @ moments[:width, width:] @ second, False)
    return first @ left * correlations, second @ right.T * correlations


def _cutoff(fits: Vectors, random_fits: Vectors) -> float:
    """The highest fit below which most captions are thought wrong.

    Half of the wrong captions fit worse than the median random one, which tells their number.
    """
    wrong = 2 * np.count_nonzero(fits < np.median(random_fits))
    if wrong > len(fits) / 2:
        return -np.inf  # The features say too little about these captions.
    ordered = np.sort(fits)
    expected = wrong * np.searchsorted(np.sort(random_fits), ordered, "right") / len(fits)
    is_precise = expected >= _LEAST_PRECISION * np.arange(1, len(fits) + 1)
    return float(ordered[is_precise].max(initial=-np.inf))
