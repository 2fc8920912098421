"""The endless stream of training examples.

Randomness is addressed, not consumed: order, augmentation and the caption drawn are functions of
(seed, epoch, row), so they do not depend on the workers or on what was read before.
"""

import math
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from capsight.config.schema import TrainConfig
from capsight.config.sections.images import ImagesConfig
from capsight.data.shards import Shards
from capsight.data.short_queries import short_queries
from capsight.data.streaming.order import StreamingOrder, Window
from capsight.data.text.normalization import mirror_caption
from capsight.data.transforms.augmentation import AugmentedImage, augment
from capsight.data.transforms.device_decoding import EncodedView, leave_encoded
from capsight.utils.vectors import Rows

_ORDER, _EXAMPLE, _SUBSET, _CAPTION, _OBJECTIVE, _BUCKET = range(6)
_IMAGES_OF_A_QUERY = 3


class Example(NamedTuple):
    row: int
    view: AugmentedImage | EncodedView | None
    captions: list[list[int]]
    """The token ids of the captions drawn. Each is empty for a model without a vocabulary."""
    labels: list[int]
    seed: tuple[int, ...]
    """The seed for whatever the objective draws."""
    texts: Sequence[str] = ()
    """The drawn captions as they were written."""


class _Bucket(NamedTuple):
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
        self._has_captions = images.kind == "captions"
        self._ordered_epoch, self._order = -1, np.empty(0, np.int64)
        self._bucket = _Bucket((-1, -1), self._order, self._order)
        self._streaming = StreamingOrder(images.starts, train) if train.streaming.enabled else None
        self._expected: tuple[int, set[Window]] | None = None

    def expect(self, positions: Sequence[int]) -> None:
        """Fetches the shards of these examples, and the next ones, before they are asked for."""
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
    ) -> Example:
        epoch, offset = divmod(position, self.epoch_size)
        row, caption = self._row_and_caption(epoch, offset)
        random = self._random(_EXAMPLE, epoch, row)
        config = self.config.at(resolution) if resolution else self.config
        view = self._view(row, config, random) if with_view else None
        is_mirrored, drawn = view and view.mirrored, []
        written = self.images.value(row, "captions") if self._has_captions else []
        captions: list[list[int]] = [[] for _ in written]
        if tokens := self._tokens:
            captions = (is_mirrored and tokens.value(row, "mirrored")) or tokens.value(
                row, "tokens"
            )
        if captions:
            if self._train.single_caption:
                caption = self._fixed_caption(row, len(captions))
            numbers = list(range(len(captions)))
            drawn = [numbers.pop(random.integers(len(numbers)) if caption is None else caption)]
            if (wanted := self._train.captions_per_image) != 1:
                others = [numbers[place] for place in random.permutation(len(numbers))]
                drawn += others if wanted == "all" else others[: wanted - 1]
        texts = [written[number] for number in drawn]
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
    ) -> AugmentedImage | EncodedView:
        encoded, pixel_range = self.images.value(row, "image"), self.images.pixel_range
        if config.decode_on_device and (view := leave_encoded(encoded, config, random)):
            return view
        with self.images.naming_damage(row):
            return augment(encoded, config, random, pixel_range)

    def rows(self) -> list[int]:
        """The rows that it visits."""
        return np.sort(self._shuffled(0)).tolist()

    @cached_property
    def short_queries(self) -> dict[int, list[str]]:
        """The short queries by row. Empty unless `train.short_queries` is set."""
        is_wanted = self._train.short_queries and self._has_captions
        return short_queries(self.images, self.rows(), _IMAGES_OF_A_QUERY) if is_wanted else {}

    def some_captions(self, images: int) -> list[list[int]]:
        """The captions of about that many images at most, spread evenly."""
        assert self._tokens
        every, starts = math.ceil(len(self._tokens) / images), self._tokens.starts
        rows: Iterable[int] = range(0, len(self._tokens), every)
        if self._streaming:  # Whole shards, so that few are fetched.
            rows = chain.from_iterable(range(*bounds) for bounds in list(pairwise(starts))[::every])
        return [caption for row in rows for caption in self._tokens.value(row, "tokens")]

    def name(self, position: int) -> str:
        row, _ = self._row_and_caption(*divmod(position, self.epoch_size))
        return self.images.value(row, "key")

    def _row_and_caption(self, epoch: int, offset: int) -> tuple[int, int | None]:
        if self._streaming:
            return self._streaming.row(epoch * self.epoch_size + offset), None
        if epoch != self._ordered_epoch:
            self._order, self._ordered_epoch = self._shuffled(epoch), epoch
        # Batches run on across epochs. Only those that lie whole in this one are bucketed.
        size = self._train.batch_size
        first = -epoch * self.epoch_size % size
        end = first + (self.epoch_size - first) // size * size
        if not (
            self._train.length_bucketing.enabled and self._has_captions and first <= offset < end
        ):
            return int(self._order[offset]), None
        bucket_size = size * self._train.length_bucketing.batches
        start = offset - (offset - first) % bucket_size
        if self._bucket.place != (epoch, start):
            rows = self._order[start : min(start + bucket_size, end)]
            self._bucket = self._sorted_by_length((epoch, start), rows)
        return int(self._bucket.rows[offset - start]), int(self._bucket.captions[offset - start])

    def _shuffled(self, epoch: int) -> Rows:
        rows = np.arange(len(self.images))
        if self.epoch_size < len(rows):
            # A prefix of one permutation, so a smaller share is part of every larger one.
            rows = np.sort(self._random(_SUBSET, 0, 0).permutation(rows)[: self.epoch_size])
        self._random(_ORDER, epoch, 0).shuffle(rows)
        return rows

    def _sorted_by_length(self, place: tuple[int, int], rows: Rows) -> _Bucket:
        """Draw the captions, sort by their length, cut into batches, and shuffle those."""
        random, counts = self._random(_BUCKET, *place), self.images.list_sizes("captions", rows)
        captions = random.integers(counts)
        if self._train.single_caption:
            captions = np.fromiter(map(self._fixed_caption, rows.tolist(), counts), np.int64)
        if self._tokens:
            lengths = self._tokens.list_sizes("tokens", rows, captions)
        else:
            pairs = zip(rows.tolist(), captions.tolist(), strict=True)
            lengths = np.array([len(self.images.value(row, "captions")[n]) for row, n in pairs])
        by_length = np.argsort(lengths, kind="stable")
        order = random.permutation(by_length.reshape(-1, self._train.batch_size)).ravel()
        return _Bucket(place, rows[order], captions[order])

    def _fixed_caption(self, row: int, count: int) -> int:
        return int(self._random(_CAPTION, 0, row).integers(count))

    def _random(self, purpose: int, epoch: int, row: int) -> np.random.Generator:
        return np.random.default_rng([self._train.seed, purpose, epoch, row])
