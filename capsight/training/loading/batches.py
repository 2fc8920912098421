"""Batches for training, each built whole by one worker."""

import math
from typing import NamedTuple

import numpy as np

from capsight.config.schema import TrainConfig
from capsight.data.sampler import Example, ExampleStream
from capsight.data.transforms.augmentation import Pixels
from capsight.errors import CapsightError
from capsight.models.architecture import Architecture
from capsight.models.targets import Annotation, Targets, make_targets
from capsight.training.distributed.world import SINGLE_PROCESS, World
from capsight.training.extras import inverse_frequencies, with_bags, with_parallel_prediction
from capsight.training.optim.schedules import resolution_at, total_steps

_IMAGES_FOR_FREQUENCIES = 100_000


class MicroBatch(NamedTuple):
    pixels: Pixels
    targets: Targets
    rows: list[int]


def count_micro_batches(config: TrainConfig, ranks: int) -> int:
    """As many on every rank, since ranks may meet in each pass."""
    most, fewest = math.ceil(config.batch_size / ranks), config.batch_size // ranks
    # Batch norm needs two images, so no pass gets one alone.
    if fewest < 2:
        raise CapsightError(f"train.batch_size must be {2 * ranks} or more, 2 for each rank.")
    return min(math.ceil(most / config.micro_batch_size), fewest // 2)


class TrainingBatches:
    def __init__(
        self,
        stream: ExampleStream,
        config: TrainConfig,
        architecture: Architecture,
        world: World = SINGLE_PROCESS,
    ) -> None:
        self._architecture = architecture
        self._stream, self._size = stream, config.batch_size
        self._share = world.share(self._size)
        self._micro_batches = count_micro_batches(config, world.world_size)
        self._config, self._steps = config, total_steps(config, stream.epoch_size)
        if config.token_term:
            captions = stream.some_captions(_IMAGES_FOR_FREQUENCIES)
            self._rarity = inverse_frequencies(captions, architecture.vocabulary_size)

    def __call__(self, step: int) -> list[MicroBatch]:
        resolution = resolution_at(self._stream.config, step, self._steps)
        positions = step * self._size + np.array(self._share)
        return [
            self._micro_batch(
                [self._stream.example(position, resolution) for position in part.tolist()]
            )
            for part in np.array_split(positions, self._micro_batches)
        ]

    def _micro_batch(self, examples: list[Example]) -> MicroBatch:
        config = self._config
        notes = [Annotation(own, e.labels, e.seed) for e in examples for own in e.captions or [[]]]
        targets = make_targets(self._architecture, notes)
        if len(notes) > len(examples):
            targets = targets.sharing_images([len(example.captions) for example in examples])
        if config.parallel_share:
            targets = with_parallel_prediction(targets, examples, config.parallel_share)
        if config.token_term:
            targets = with_bags(targets, examples, self._rarity, config.token_term)
        pixels = Pixels.of([example.view for example in examples])
        return MicroBatch(pixels, targets, [example.row for example in examples])

    def names(self, step: int) -> list[str]:
        return [self._stream.name(step * self._size + place) for place in range(self._size)]
