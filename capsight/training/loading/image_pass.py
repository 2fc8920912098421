"""One ordered pass over a dataset's images, for validation and evaluation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from PIL import Image
from torch import Tensor

from capsight.config.sections.runtime import RuntimeConfig
from capsight.data.transforms.preprocessing import Preprocessing, stack_pixels
from capsight.training.distributed.world import SINGLE_PROCESS, World
from capsight.training.loading.data_loader import choose_workers, prefetch

ImageAt = Callable[[int], Image.Image]


@dataclass(frozen=True)
class ImagePass:
    preprocessing: Preprocessing
    runtime: RuntimeConfig
    device: torch.device
    world: World = SINGLE_PROCESS

    def row_batches(self, rows: Sequence[int], split: str) -> list[Sequence[int]]:
        """This rank's share of the rows, in batches of the split's size."""
        size = (split == "test" and self.runtime.test_batch_size) or self.runtime.eval_batch_size
        share = self.world.share(len(rows))
        own = rows[share.start : share.stop]
        return [own[start : start + size] for start in range(0, len(own), size)]

    def batches(
        self, image_at: ImageAt, rows: Sequence[int], split: str = "val"
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        """Rows in order, with their normalised images on the device."""
        batches = self.row_batches(rows, split)
        workers = choose_workers(self.runtime.workers, self.device)
        loaded = prefetch(
            partial(self._pixels, image_at, batches), range(len(batches)), workers, self.device
        )
        for own, pixels in zip(batches, loaded, strict=True):
            yield own, self.preprocessing.normalize(pixels, self.device)

    def _pixels(self, image_at: ImageAt, batches: list[Sequence[int]], batch: int) -> Tensor:
        return stack_pixels([self.preprocessing.resize(image_at(row)) for row in batches[batch]])
