"""The endless stream of training examples.

Randomness is addressed, not consumed: order, augmentation and the caption drawn are functions of
(seed, epoch, row), so they do not depend on the workers or on what was read before.
"""

import math
import os
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capsight.config.schema import TrainConfig
from capsight.config.sections.images import ImagesConfig
from capsight.data.shards import Shards
from capsight.data.streaming.order import StreamingOrder, Window
from capsight.data.text.normalization import mirror_caption
from capsight.data.transforms.augmentation import View, augment
from capsight.data.transforms.device_decoding import EncodedView, leave_encoded

_ORDER, _EXAMPLE, _SUBSET, _CAPTION, _OBJECTIVE, _POOL = range(6)

Rows = NDArray[np.int64]


class Example(NamedTuple):
    row: int
    view: View | EncodedView | None
    captions: list[list[int]]
    labels: list[int]
    seed: tuple[int, ...]
    """For whatever the objective draws."""
    texts: Sequence[str] = ()
    """Those captions as they were written."""


class _Pool(NamedTuple):
    place: tuple[int, int]
    """The epoch, and the offset in it."""
    rows: Rows
    captions: Rows


class ExampleStream:
    """Position after position; each run of `epoch_size` of them visits every image once."""

    def __init__(
        self, images: Shards, tokens: Shards | None, config: ImagesConfig, train: TrainConfig
    ) -> None:
        self.images, self._tokens, self.config, self._train = images, tokens, config, train
        self.epoch_size = max(1, round(len(images) * train.percentage / 100))
        self._ordered_epoch, self._order = -1, np.empty(0, np.int64)
        self._pool = _Pool((-1, -1), self._order, self._order)
        self._streaming = StreamingOrder(images.starts, train) if train.streaming.enabled else None
        self._expected: tuple[int, set[Window]] | None = None

    def expect(self, positions: Sequence[int]) -> None:
        """Before those examples are asked for: their shards are fetched, and the next ones too."""
        order = self._streaming
        # By process, since a forked worker inherits none of its parent's fetches.
        if order and self._expected != (expected := (os.getpid(), order.windows(positions))):
            now, following = order.shards(expected[1]), map(order.following, expected[1])
            soon = [shard for shard in order.shards(following) if shard not in now]
            for shards in filter(None, (self.images, self._tokens)):
                shards.expect(now, soon)
            self._expected = expected

    def example(
        self,
        position: int,
        resolution: int | None = None,
        with_view: bool = True,
        with_texts: bool = False,
    ) -> Example:
        epoch, offset = divmod(position, self.epoch_size)
        row, caption = self._row_and_caption(epoch, offset)
        random = self._random(_EXAMPLE, epoch, row)
        config = self.config.at(resolution) if resolution else self.config
        view = self._view(row, config, random) if with_view else None
        is_mirrored, captions, drawn = view and view.mirrored, [], []
        if self._tokens:
            captions = (is_mirrored and self._tokens.value(row, "mirrored")) or self._tokens.value(
                row, "tokens"
            )
            if self._train.single_caption:
                caption = self._fixed_caption(row, len(captions))
            numbers = list(range(len(captions)))
            drawn = [numbers.pop(random.integers(len(numbers)) if caption is None else caption)]
            if (wanted := self._train.captions_per_image) != 1:
                others = [numbers[place] for place in random.permutation(len(numbers))]
                drawn += others if wanted == "all" else others[: wanted - 1]
        written = self.images.value(row, "captions") if with_texts else []
        texts = [written[number] for number in drawn if with_texts]
        return Example(
            row,
            view,
            [captions[number] for number in drawn],
            self.images.value(row, "labels"),
            (self._train.seed, _OBJECTIVE, epoch, row),
            list(map(mirror_caption, texts)) if is_mirrored else texts,
        )

    def _view(
        self, row: int, config: ImagesConfig, random: np.random.Generator
    ) -> View | EncodedView:
        encoded, pixel_range = self.images.value(row, "image"), self.images.pixel_range
        if config.decode_on_device and (view := leave_encoded(encoded, config, random)):
            return view
        with self.images.naming_damage(row):
            return augment(encoded, config, random, pixel_range)

    def rows(self) -> list[int]:
        """Those that it visits."""
        return np.sort(self._shuffled(0)).tolist()

    def some_captions(self, images: int) -> list[list[int]]:
        """Of about that many images at most, spread evenly."""
        assert self._tokens
        every, starts = math.ceil(len(self._tokens) / images), self._tokens.starts
        rows: Iterable[int] = range(0, len(self._tokens), every)
        if self._streaming:  # Whole shards, so that few are fetched.
            rows = chain.from_iterable(range(*own) for own in list(pairwise(starts))[::every])
        return [caption for row in rows for caption in self._tokens.value(row, "tokens")]

    def name(self, position: int) -> str:
        row, _ = self._row_and_caption(*divmod(position, self.epoch_size))
        return self.images.value(row, "key")

    def _row_and_caption(self, epoch: int, offset: int) -> tuple[int, int | None]:
        if self._streaming:
            return self._streaming.row(epoch * self.epoch_size + offset), None
        if epoch != self._ordered_epoch:
            self._order, self._ordered_epoch = self._shuffled(epoch), epoch
        # Batches run on across epochs. Only those that lie whole in this one are pooled.
        size = self._train.batch_size
        first = -epoch * self.epoch_size % size
        end = first + (self.epoch_size - first) // size * size
        if not (self._train.pooling.enabled and self._tokens and first <= offset < end):
            return int(self._order[offset]), None
        pool_size = size * self._train.pooling.batches
        start = offset - (offset - first) % pool_size
        if self._pool.place != (epoch, start):
            rows = self._order[start : min(start + pool_size, end)]
            self._pool = self._pooled((epoch, start), rows, self._tokens)
        return int(self._pool.rows[offset - start]), int(self._pool.captions[offset - start])

    def _shuffled(self, epoch: int) -> Rows:
        rows = np.arange(len(self.images))
        if self.epoch_size < len(rows):
            # A prefix of one permutation, so a smaller share is part of every larger one.
            rows = np.sort(self._random(_SUBSET, 0, 0).permutation(rows)[: self.epoch_size])
        self._random(_ORDER, epoch, 0).shuffle(rows)
        return rows

    def _pooled(self, place: tuple[int, int], rows: Rows, tokens: Shards) -> _Pool:
        """Draw the captions, sort by their length, cut into batches, and shuffle those."""
        random, counts = self._random(_POOL, *place), tokens.list_sizes("tokens", rows)
        captions = random.integers(counts)
        if self._train.single_caption:
            captions = np.fromiter(map(self._fixed_caption, rows.tolist(), counts), np.int64)
        by_length = np.argsort(tokens.list_sizes("tokens", rows, captions), kind="stable")
        order = random.permutation(by_length.reshape(-1, self._train.batch_size)).ravel()
        return _Pool(place, rows[order], captions[order])

    def _fixed_caption(self, row: int, count: int) -> int:
        return int(self._random(_CAPTION, 0, row).integers(count))

    def _random(self, purpose: int, epoch: int, row: int) -> np.random.Generator:
        return np.random.default_rng([self._train.seed, purpose, epoch, row])
