"""Whether new images come from another distribution than a reference sample."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from capsight.errors import CapsightError
from capsight.utils.files import write_atomically
from capsight.utils.vectors import Vectors

FORMAT_VERSION = 1
REFERENCE_FILE = "reference.safetensors"
MOST_IMAGES, FEWEST_IMAGES = 1000, 10
"""The limits on each side of the test."""
_PERMUTATIONS, _NEIGHBOURS = 1999, 5
SMALLEST_P_VALUE = 1 / (_PERMUTATIONS + 1)


class Drift(NamedTuple):
    p_value: float
    mmd: float
    """The squared maximum mean discrepancy, unbiased: near 0 for one distribution."""


def save_reference(path: Path, features: Vectors) -> None:
    header = {"format_version": str(FORMAT_VERSION)}
    write_atomically(path, save({"features": np.ascontiguousarray(features)}, header))


def load_reference(path: Path) -> Vectors:
    try:
        with safe_open(path, "numpy") as file:
            if int((file.metadata() or {}).get("format_version", 0)) > FORMAT_VERSION:
                raise CapsightError(
                    "A newer capsight stored this reference sample. Upgrade capsight."
                )
            return file.get_tensor("features")
    except SafetensorError as error:
        raise CapsightError("The stored reference sample is damaged. Give --reference.") from error


def two_sample_test(reference: Vectors, new: Vectors) -> Drift:
    """A permutation test of the MMD, with a Gaussian kernel as wide as the median distance."""
    from scipy.stats import permutation_test
    from sklearn.metrics.pairwise import cosine_distances

    distances = cosine_distances(np.vstack([reference, new]).astype(np.float64))
    width = np.median(distances[np.triu_indices_from(distances, 1)]) or 1.0
    np.fill_diagonal(kernel := np.exp(-distances / width), 0)
    m, n, sums = len(reference), len(new), kernel.sum(axis=1)

    def mmd(_: NDArray[np.int64], second: NDArray[np.int64], axis: int) -> NDArray[np.float64]:
        """The statistic of many splits of the rows at once."""
        np.put_along_axis(
            is_new := np.zeros((*second.shape[:-1], m + n)), second.astype(int), 1, axis
        )
        within_new = ((is_new @ kernel) * is_new).sum(axis)
        across = is_new @ sums - within_new
        within_old = sums.sum() - 2 * across - within_new
        return within_old / (m * (m - 1)) + within_new / (n * (n - 1)) - 2 * across / (m * n)

    found = permutation_test(
        (np.arange(m), np.arange(m, m + n)),
        mmd,
        vectorized=True,
        n_resamples=_PERMUTATIONS,
        batch=500,
        alternative="greater",
        rng=0,
    )
    return Drift(float(found.pvalue), float(found.statistic))


def unfamiliarity(reference: Vectors, new: Vectors) -> tuple[Vectors, float]:
    """Each new image's mean cosine distance to its nearest in the reference; and the usual one."""
    from sklearn.neighbors import NearestNeighbors

    neighbours = NearestNeighbors(n_neighbors=_NEIGHBOURS, metric="cosine").fit(reference)
    distances, usual = (neighbours.kneighbors(rows)[0].mean(axis=1) for rows in (new, None))
    return distances, float(np.median(usual))
