"""A batch's way to the device."""

from collections.abc import Sequence

import torch

from capsight.models.hardware import each_tensor, to_device
from capsight.training.loading.batches import InputSource, MicroBatch
from capsight.training.step import MicroBatches


class Transfers:
    """The host runs ahead of a GPU, so on a side stream this work overlaps the step before."""

    def __init__(self, source: InputSource, device: torch.device) -> None:
        self._source, self._device = source, device
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: Sequence[MicroBatch]) -> MicroBatches:
        if self._side is None:
            return self._moved(batch)
        with torch.cuda.stream(self._side):
            moved = self._moved(batch)
        main = torch.cuda.current_stream(self._device)
        main.wait_stream(self._side)
        # Or the side stream would reuse their memory while the step still reads it.
        each_tensor(moved, lambda tensor: tensor.record_stream(main))
        return moved

    def _moved(self, batch: Sequence[MicroBatch]) -> MicroBatches:
        return [
            (
                self._source.on_device(micro_batch.inputs, self._device),
                to_device(micro_batch.targets, self._device),
            )
            for micro_batch in batch
        ]
