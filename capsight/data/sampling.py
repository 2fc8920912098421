"""The endless stream of training examples.

Randomness is addressed, not consumed: order, augmentation and the caption drawn are functions of
(seed, epoch, row), so they do not depend on the workers or on what was read before.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from capsight.config.schema import ImagesConfig
from capsight.data.shards import Shards
from capsight.data.transforms import augment

_ORDER, _EXAMPLE = range(2)


class Example(NamedTuple):
    row: int
    image: Image.Image
    tokens: list[int]


class ExampleStream:
    def __init__(self, images: Shards, tokens: Shards, config: ImagesConfig, seed: int) -> None:
        self._images, self._tokens, self._config, self._seed = images, tokens, config, seed
        self._ordered_epoch = -1
        self._order: NDArray[np.int64] = np.empty(0, np.int64)

    @property
    def epoch_size(self) -> int:
        return len(self._images)

    def example(self, position: int) -> Example:
        epoch, offset = divmod(position, self.epoch_size)
        if epoch != self._ordered_epoch:
            self._order = self._random(_ORDER, epoch, 0).permutation(self.epoch_size)
            self._ordered_epoch = epoch
        row = int(self._order[offset])
        random = self._random(_EXAMPLE, epoch, row)
        image, mirrored = augment(self._images.image(row), self._config, random)
        captions = mirrored and self._tokens.value(row, "mirrored")
        captions = captions or self._tokens.value(row, "tokens")
        return Example(row, image, captions[random.integers(len(captions))])

    def _random(self, purpose: int, epoch: int, row: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, purpose, epoch, row])
