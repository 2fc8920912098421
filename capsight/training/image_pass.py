"""One ordered pass over a dataset's images, for validation and evaluation."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from PIL import Image
from torch import Tensor

from capsight.config.schema import RuntimeConfig
from capsight.data.transforms import Preprocessing, stack_pixels
from capsight.training.batches import choose_workers, prefetch


@dataclass(frozen=True)
class ImagePass:
    preprocessing: Preprocessing
    runtime: RuntimeConfig
    device: torch.device

    def batches(
        self, image_at: Callable[[int], Image.Image], count: int
    ) -> Iterator[tuple[range, Tensor]]:
        """Rows in order, with their normalised images on the device."""
        batches = math.ceil(count / self.runtime.eval_batch_size)
        workers = choose_workers(self.runtime.workers, self.device)
        build = partial(self._pixels, image_at, count)
        for batch, pixels in enumerate(prefetch(build, batches, workers, self.device)):
            rows = self._rows(count, batch)
            yield rows, self.preprocessing.normalize(pixels, self.device)

    def _rows(self, count: int, batch: int) -> range:
        size = self.runtime.eval_batch_size
        return range(batch * size, min((batch + 1) * size, count))

    def _pixels(self, image_at: Callable[[int], Image.Image], count: int, batch: int) -> Tensor:
        images = map(image_at, self._rows(count, batch))
        return stack_pixels([self.preprocessing.resize(image) for image in images])
