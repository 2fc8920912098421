"""The endless stream of training examples.

Randomness is addressed, not consumed: order, augmentation and the caption drawn are functions of
(seed, epoch, row), so they do not depend on the workers or on what was read before.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from capsight.config.schema import ImagesConfig, TrainConfig
from capsight.data.shards import Shards
from capsight.data.transforms import augment

_ORDER, _EXAMPLE, _SUBSET, _CAPTION, _OBJECTIVE = range(5)


class Example(NamedTuple):
    row: int
    image: Image.Image
    tokens: list[int]
    labels: list[int]
    seed: tuple[int, ...]
    """For whatever the objective draws."""


class ExampleStream:
    def __init__(
        self, images: Shards, tokens: Shards, config: ImagesConfig, train: TrainConfig
    ) -> None:
        self._images, self._tokens, self._config = images, tokens, config
        self._seed, self._single_caption = train.seed, train.single_caption
        # A prefix of one permutation, so a smaller share is part of every larger one.
        kept = max(1, round(len(images) * train.percentage / 100))
        self._rows = np.sort(self._random(_SUBSET, 0, 0).permutation(len(images))[:kept])
        self._ordered_epoch = -1
        self._order: NDArray[np.int64] = self._rows

    @property
    def epoch_size(self) -> int:
        return len(self._rows)

    def example(self, position: int) -> Example:
        epoch, offset = divmod(position, self.epoch_size)
        if epoch != self._ordered_epoch:
            self._order = self._random(_ORDER, epoch, 0).permutation(self._rows)
            self._ordered_epoch = epoch
        row = int(self._order[offset])
        random = self._random(_EXAMPLE, epoch, row)
        image, mirrored = augment(self._images.image(row), self._config, random)
        captions = mirrored and self._tokens.value(row, "mirrored")
        captions = captions or self._tokens.value(row, "tokens")
        chooser = self._random(_CAPTION, 0, row) if self._single_caption else random
        tokens, labels = (
            captions[chooser.integers(len(captions))],
            self._images.value(row, "labels"),
        )
        return Example(row, image, tokens, labels, (self._seed, _OBJECTIVE, epoch, row))

    def _random(self, purpose: int, epoch: int, row: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, purpose, epoch, row])
