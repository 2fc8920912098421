"""The streaming order: shards are shuffled, then the samples within a window of shards.

An epoch lays its shuffled shards end to end, and cuts that into lanes (MosaicML Streaming's
canonical nodes). Each lane fills a fixed part of every batch. So a rank, which takes a run of a
batch's places, reads only its own lanes' shards, and the batches do not depend on the ranks.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capsight.config.schema import TrainConfig

# Apart from those of the sampler.
_SHARDS, _SAMPLES = 100, 101
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
Ints = NDArray[np.int64]


class Window(NamedTuple):
    epoch: int
    lane: int
    number: int


class _Epoch(NamedTuple):
    shards: Ints
    starts: Ints
    """The first rows of those shards, as they lie end to end."""
    cuts: list[list[int]]
    """Where each lane's windows begin, and where its last one ends."""


class StreamingOrder:
    """The order of streamed rows. It holds only one window of rows for each lane."""

    def __init__(self, shard_starts: Sequence[int], train: TrainConfig) -> None:
        self._starts, self._size = np.array(shard_starts), shard_starts[-1]
        self._seed, self._batch_size = train.seed, train.batch_size
        self._window, lanes = train.streaming.window, train.streaming.lanes
        self._slots = [self._batch_size * lane // lanes for lane in range(lanes + 1)]
        self._epochs: dict[int, _Epoch] = {}
        self._rows: dict[int, tuple[Window, Ints]] = {}

    def row(self, position: int) -> int:
        window, place = self._locate(position)
        if window.lane not in self._rows or self._rows[window.lane][0] != window:
            self._rows[window.lane] = window, self._shuffled_rows(window)
        return int(self._rows[window.lane][1][place])

    def windows(self, positions: Iterable[int]) -> set[Window]:
        return {self._locate(position)[0] for position in positions}

    def following(self, window: Window) -> Window:
        epoch, lane, number = window
        is_last = number + 2 >= len(self._epoch(epoch).cuts[lane])
        return Window(epoch + 1, lane, 0) if is_last else Window(epoch, lane, number + 1)

    def shards(self, windows: Iterable[Window]) -> list[int]:
        found: list[int] = []
        for epoch, lane, number in sorted(windows):
            order = self._epoch(epoch)
            if span := _touched(order.starts, *order.cuts[lane][number : number + 2]):
                found += order.shards[span.start : span.stop].tolist()
        return list(dict.fromkeys(found))

    def _locate(self, position: int) -> tuple[Window, int]:
        epoch = position // self._size
        lane = bisect_right(self._slots, position % self._batch_size) - 1
        cuts = self._epoch(epoch).cuts[lane]
        offset = cuts[0] + self._taken(lane, position) - self._taken(lane, epoch * self._size)
        number = bisect_right(cuts, offset) - 1
        return Window(epoch, lane, number), offset - cuts[number]

    def _taken(self, lane: int, position: int) -> int:
        """How many of the positions before this one are the lane's. Batches run across epochs."""
        (first, end) = self._slots[lane : lane + 2]
        (batches, slot) = divmod(position, self._batch_size)
        return batches * (end - first) + min(max(slot, first), end) - first

    def _epoch(self, epoch: int) -> _Epoch:
        if epoch not in self._epochs:
            random = np.random.default_rng([self._seed, _SHARDS, epoch])
            shards = _stratified(len(self._starts) - 1, self._window, random)
            starts = np.concatenate([[0], np.diff(self._starts)[shards].cumsum()])
            lengths = (
                self._taken(lane, (epoch + 1) * self._size) - self._taken(lane, epoch * self._size)
                for lane in range(len(self._slots) - 1)
            )
            cuts = [
                self._cuts(starts, *bounds) for bounds in pairwise(accumulate(lengths, initial=0))
            ]
            near = {key: order for key, order in self._epochs.items() if abs(key - epoch) <= 2}
            self._epochs = near | {epoch: _Epoch(shards, starts, cuts)}
        return self._epochs[epoch]

    def _cuts(self, starts: Ints, begin: int, end: int) -> list[int]:
        """Evenly, since a short last window would end the epoch on a few classes."""
        span = _touched(starts, begin, end)
        count = math.ceil(len(span) / self._window)
        inner = [int(starts[span[len(span) * number // count]]) for number in range(1, count)]
        return [begin, *inner, end]

    def _shuffled_rows(self, window: Window) -> Ints:
        order = self._epoch(window.epoch)
        begin, end = order.cuts[window.lane][window.number : window.number + 2]
        offsets = np.arange(begin, end)
        places = np.searchsorted(order.starts, offsets, "right") - 1
        rows = self._starts[order.shards[places]] + offsets - order.starts[places]
        return np.random.default_rng([self._seed, _SAMPLES, *window]).permutation(rows)


def _stratified(count: int, window: int, random: np.random.Generator) -> Ints:
    """A shuffle in which any `window` shards in a row come evenly from all over the dataset.

    Of data that is sorted by class, a plain shuffle would give each window too much of some.
    """
    strata = np.array_split(np.arange(count), min(count, window))
    # Steps of the golden ratio spread shorter runs evenly too.
    turns = (random.random() + _GOLDEN_RATIO * np.arange(len(strata))) % 1
    places = [
        (random.permutation(len(stratum)) + turn) / len(stratum)
        for stratum, turn in zip(strata, turns, strict=True)
    ]
    return np.argsort(np.concatenate(places), kind="stable")


def _touched(starts: Ints, begin: int, end: int) -> range:
    """The shards that hold any of those offsets."""
    first, last = np.searchsorted(starts, [begin, end - 1], "right") - 1
    return range(first, last + 1) if begin < end else range(0)
