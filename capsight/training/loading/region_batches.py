"""Batches for a detector: whole images, mirrored at random, with their boxes and masks."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capsight.config.schema import TrainConfig
from capsight.data.masks import decoded, run_lengths
from capsight.data.shards import Shards
from capsight.data.transforms.preprocessing import Preprocessing, stack_pixels
from capsight.models.detector import Regions
from capsight.training.loading.batches import MicroBatch


class RegionBatches:
    def __init__(
        self, shards: Shards, preprocessing: Preprocessing, config: TrainConfig, with_masks: bool
    ) -> None:
        self._preprocessing, self.epoch_size = preprocessing, len(shards)
        self._shards = shards.seen_with(preprocessing.pixel_range)
        self._config, self._with_masks = config, with_masks
        self._epoch = -1
        self._order: NDArray[np.int64] = np.empty(0, np.int64)
        self._mirrored: NDArray[np.bool_] = np.empty(0, bool)

    def __call__(self, step: int) -> list[MicroBatch]:
        size, most = self._config.batch_size, self._config.images_per_pass
        examples = [self._example(step * size + place) for place in range(size)]
        micro_batches = (
            zip(*examples[start : start + most], strict=True) for start in range(0, size, most)
        )
        return [
            MicroBatch(list(pixels), Regions(list(objects)), list(rows))
            for pixels, objects, rows in micro_batches
        ]

    def on_device(self, inputs: list[Tensor], device: torch.device) -> list[Tensor]:
        return [self._preprocessing.normalize(pixels[None], device)[0] for pixels in inputs]

    def names(self, step: int) -> list[str]:
        return [self._shards.value(row, "key") for _, _, rows in self(step) for row in rows]

    def _example(self, position: int) -> tuple[Tensor, dict[str, Tensor], int]:
        epoch, offset = divmod(position, len(self._shards))
        if epoch != self._epoch:
            random = np.random.default_rng([self._config.seed, epoch])
            self._epoch, self._order = epoch, random.permutation(len(self._shards))
            self._mirrored = random.random(len(self._shards)) < 0.5
        row = int(self._order[offset])
        pixels = stack_pixels([self._shards.image(row)])[0]
        height, width = pixels.shape[:2]
        things = [i for i in self._shards.objects(row)["instances"] if not i["ignored"]]
        boxes = torch.tensor([thing["box"] for thing in things], dtype=torch.float).view(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        boxes = boxes.clamp(min=0).minimum(torch.tensor([width, height] * 2))
        target = {
            "boxes": boxes,
            "labels": torch.tensor([t["label"] for t in things], dtype=torch.long),
        }
        if self._with_masks:
            encoded = [
                run_lengths(thing.get("mask"), thing["box"], width, height) for thing in things
            ]
            target["masks"] = torch.from_numpy(decoded(encoded, width, height))
        if self._mirrored[offset]:
            pixels, boxes[:, [0, 2]] = pixels.flip(1), width - boxes[:, [2, 0]]
            target |= {"masks": target["masks"].flip(2)} if self._with_masks else {}
        # Public annotations hold boxes with no area, which torchvision refuses.
        has_area = (boxes[:, 2:] - boxes[:, :2] >= 1).all(dim=1)
        return pixels, {name: values[has_area] for name, values in target.items()}, row
