"""Images whose very bytes are in two splits, which makes a score look better than it is."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from capsight.data.samples import Problem
from capsight.data.shards import Shards


def duplicates_across(splits: Mapping[str, Shards]) -> Iterator[Problem]:
    """`splits` begins with the largest, which is never in memory whole."""
    for (name, shards), (later_name, later) in combinations(splits.items(), 2):
        digests = np.concatenate([np.empty(0, np.uint64), *_digests(later)])
        order = np.argsort(digests, kind="stable")
        digests, twins, start = digests[order], dict[int, int](), 0
        for digest in _digests(shards):
            firsts, ends = (np.searchsorted(digests, digest, side) for side in ("left", "right"))
            for row in np.flatnonzero(ends > firsts).tolist():
                if order[firsts[row]] not in twins:
                    twins |= dict.fromkeys(order[firsts[row] : ends[row]].tolist(), start + row)
            start += len(digest)
        for later_row, row in sorted(twins.items()):
            twin = f"{shards.value(row, 'key')} in the {name} split"
            origin = f"{later.value(later_row, 'key')} in the {later_name} split"
            yield Problem(origin, f"an exact duplicate of {twin}; both are kept", loses_image=False)


def _digests(shards: Shards) -> Iterator[NDArray[np.uint64]]:
    return (np.array(column, np.uint64) for column in shards.column_by_shard("digest"))
