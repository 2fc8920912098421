"""The trainer's inputs. Each batch is built whole by one worker."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from capsight.config.schema import TrainConfig
from capsight.config.sections.tasks import DEFAULT_TEMPLATE
from capsight.data.sampler import Example, ExampleStream
from capsight.data.text.normalization import mirror_caption
from capsight.data.transforms.augmentation import AugmentedImage, Pixels, finish
from capsight.data.transforms.device_decoding import EncodedPixels
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.models.family import Annotation
from capsight.models.hardware import to_device
from capsight.training.distributed.world import SINGLE_PROCESS, World
from capsight.training.loading.frozen_features import Frozen, fixed_view
from capsight.training.optim.schedules import resolution_at, total_steps

_IMAGES_FOR_FREQUENCIES, _IN_TEMPLATE = 100_000, 0.3


class MicroBatch(NamedTuple):
    inputs: Any
    targets: Any
    rows: list[int]


class InputSource(Protocol):
    """The trainer does not know what the inputs are: only the network and their source do."""

    epoch_size: int

    def __call__(self, step: int) -> Sequence[MicroBatch]:
        """This rank's micro-batches, on the host."""

    def on_device(self, inputs: Any, device: torch.device) -> Any:
        """What the network takes."""

    def names(self, step: int) -> list[str]:
        """The names of the step's images, on all ranks."""


def count_micro_batches(config: TrainConfig, ranks: int) -> int:
    """The number of micro-batches: equal on all ranks, which may meet in each pass."""
    most, fewest = math.ceil(config.batch_size / ranks), config.batch_size // ranks
    # Batch norm needs two images, so no micro-batch gets one alone.
    if fewest < 2:
        raise CapsightError(f"train.batch_size must be {2 * ranks} or more, 2 for each rank.")
    count = min(math.ceil(most / config.images_per_pass), fewest // 2)
    if config.cuda_graphs and count > 1:
        raise CapsightError(
            "train.cuda_graphs cannot do gradient accumulation: a replay overwrites the gradients "
            f"before it. Raise train.micro_batch_size to {most}, or turn it off."
        )
    return count


class TrainingBatches:
    def __init__(
        self,
        bundle: Bundle,
        stream: ExampleStream,
        config: TrainConfig,
        world: World = SINGLE_PROCESS,
        frozen: Frozen | None = None,
    ) -> None:
        self._frozen = frozen or Frozen()
        self._view = fixed_view(stream.config, bundle.preprocessing)
        self._preprocessing, self.epoch_size = bundle.preprocessing, stream.epoch_size
        self._stream, self._size = stream, config.batch_size
        self._share = world.share(self._size)
        self._micro_batches = count_micro_batches(config, world.world_size)
        self._steps = total_steps(config, stream.epoch_size)
        captions = partial(stream.some_captions, _IMAGES_FOR_FREQUENCIES)
        self._queries = stream.short_queries if bundle.network.towers.text else {}
        self._targets = bundle.network.objective.training_targets(config, captions)

    def __call__(self, step: int) -> list[MicroBatch]:
        resolution = resolution_at(self._stream.config, step, self._steps)
        positions = step * self._size + np.array(self._share)
        self._stream.expect(positions.tolist())
        example = partial(self._stream.example, resolution=resolution, with_view=not self._view)
        parts = np.array_split(positions, self._micro_batches)
        return [self._micro_batch(list(map(example, part.tolist())), resolution) for part in parts]

    def _micro_batch(self, examples: list[Example], resolution: int) -> MicroBatch:
        rows, images = [example.row for example in examples], self._stream.images
        inputs: Any
        if self._frozen.images:
            inputs = self._frozen.images.of(list(map(images.image_key, rows)))
        elif view := self._view:
            inputs = Pixels.of(
                [AugmentedImage(view.resize(images.image(row)), False, ()) for row in rows]
            )
        elif self._stream.config.decode_on_device:
            inputs = EncodedPixels.of(
                [example.view for example in examples if example.view], resolution
            )
        else:
            inputs = Pixels.of(
                [example.view for example in examples if isinstance(example.view, AugmentedImage)]
            )
        return MicroBatch(inputs, self._targets(list(map(self._annotations, examples))), rows)

    def _annotations(self, example: Example) -> list[Annotation]:
        queries, cached = self._short_queries(example), self._frozen.texts
        texts, tokens = [*example.texts, *queries], [*example.captions, *[[]] * len(queries)]
        features = cached.of(texts) if cached else [None] * len(texts)
        return [
            Annotation(ids, example.labels, example.seed, text, row, place >= len(example.texts))
            for place, (ids, text, row) in enumerate(zip(tokens, texts, features, strict=True))
        ] or [Annotation([], example.labels, example.seed)]

    def _short_queries(self, example: Example) -> list[str]:
        """An example's short queries, some of them in the template that `classify` uses."""
        if not self._queries:
            return []
        if not (queries := self._queries[example.row]):
            return list(example.texts[:1])
        if example.view and example.view.mirrored:
            queries = list(map(mirror_caption, queries))
        draws = np.random.default_rng(example.seed).random(len(queries))
        return [
            DEFAULT_TEMPLATE.format(text) if draw < _IN_TEMPLATE else text
            for text, draw in zip(queries, draws, strict=True)
        ]

    def on_device(self, inputs: Any, device: torch.device) -> Any:
        if isinstance(inputs, EncodedPixels):
            inputs = inputs.decoded(device)
        if isinstance(inputs, Pixels):
            return finish(self._preprocessing, inputs, device)
        return to_device(inputs, device)

    def names(self, step: int) -> list[str]:
        return [self._stream.name(step * self._size + place) for place in range(self._size)]
