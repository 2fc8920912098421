"""Times the real model, in a process of its own, since it may exhaust the memory."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from capsight.config.schema import Config
from capsight.config.tokens import END, SPECIAL_PIECES, START
from capsight.data.images import encode_pixels, open_image
from capsight.data.readers import open_source
from capsight.data.samples import Sample
from capsight.data.shards import Shards, is_prepared
from capsight.data.transforms.augmentation import Pixels, augment, finish
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.models.hardware import choose_hardware, to_device
from capsight.models.objectives.base import Annotation
from capsight.models.weights import distinct_weights, on_host
from capsight.plugins import OBJECTIVES
from capsight.training.execution import executing
from capsight.training.faults import TRAINING_MEMORY, explained_faults
from capsight.training.optim.optimizer import Optimizer
from capsight.training.step import training_step
from capsight.workspace.paths import WorkspacePaths

_SAMPLES, _SECONDS_OF_TIMING, _MOST_ROUNDS = 32, 2, 20
_PIECES_PER_WORD, _USUAL_WORDS = 1.2, 11


class Trial(NamedTuple):
    pass_seconds: float
    update_seconds: float
    loading_seconds: float
    """For one image, on one core."""
    host_bytes: int
    gpu_bytes: int
    model_bytes: int
    checkpoint_bytes: int
    images: int | None
    """In the training split, if that is known yet."""


class _Data(NamedTuple):
    samples: list[tuple[bytes, list[str]]]
    classes: int
    images: int | None


def run_trial(paths: WorkspacePaths, config: Config, pass_size: int) -> Trial | CapsightError:
    try:
        with explained_faults(TRAINING_MEMORY):
            return _measure(paths, config, pass_size)
    except CapsightError as error:
        return CapsightError(str(error))  # Raised, it would arrive inside a traceback.


def _measure(paths: WorkspacePaths, config: Config, pass_size: int) -> Trial:
    data, random = _some_data(paths, config), np.random.default_rng(0)
    samples = list(islice(cycle(data.samples), pass_size))
    started = time.perf_counter()
    pixels = Pixels.of([augment(image, config.images, random) for image, _ in samples])
    loading = (time.perf_counter() - started) / pass_size

    hardware = choose_hardware(config.runtime.device, config.train.precision)
    device, outputs = hardware.device, config.vocabulary.pieces
    bundle = Bundle.blank(
        config, data.classes if OBJECTIVES.load(config.model.objective).uses_labels else outputs
    )
    network = bundle.network.place(device).train()
    most = None if config.train.captions_per_image == "all" else config.train.captions_per_image
    texts = [captions[:most] or [""] for _, captions in samples]
    notes = [[Annotation(_tokens(text, config), [1], (0,)) for text in own] for own in texts]
    targets = to_device(network.objective.targets(notes), device)
    one_pass = (finish(bundle.preprocessing, pixels, device), targets)
    optimizer = Optimizer(network, config.optimizer, sys.maxsize, hardware)

    def seconds_for(micro_batches: int) -> float:
        return _timed(
            lambda: training_step(network, optimizer, [one_pass] * micro_batches, hardware)
        )

    with executing(network, config.train, hardware):
        training_step(network, optimizer, [one_pass], hardware)
        single = seconds_for(1)
        each = single if pass_size >= config.train.batch_size else seconds_for(2) - single
    each = min(single, max(each, single / 2))
    copy = config.runtime.resume.in_background
    copies = (on_host(distinct_weights(network), copy), optimizer.state(copy))
    model, state = (sum(tensor.nbytes for tensor in own.values()) for own in copies)
    gpu = torch.cuda.max_memory_reserved() if device.type == "cuda" else 0
    return Trial(
        each, single - each, loading, peak_host_bytes(), gpu, model, model + state, data.images
    )


def _timed(step: Callable[[], dict[str, torch.Tensor]]) -> float:
    times: list[float] = []
    while sum(times) < _SECONDS_OF_TIMING and len(times) < _MOST_ROUNDS:
        started = time.perf_counter()
        step()["loss"].item()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return median(times)


def peak_host_bytes() -> int:
    import resource  # Not on Windows.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _tokens(caption: str, config: Config) -> list[int]:
    """As many as the caption is likely to get, since there may be no vocabulary yet."""
    words = len(caption.split()) or _USUAL_WORDS
    count = min(math.ceil(_PIECES_PER_WORD * words), config.tokenize.max_length - 2)
    return [START, *[len(SPECIAL_PIECES)] * count, END]


def _some_data(paths: WorkspacePaths, config: Config) -> _Data:
    if is_prepared(paths.prepared):
        shards = Shards(paths.prepared, "train")
        rows = range(min(_SAMPLES, len(shards)))
        samples = [(shards.value(row, "image"), shards.value(row, "captions")) for row in rows]
        return _Data(samples, max(2, len(shards.classes)), len(shards))
    scenes = config.generate.get("scenes")
    if scenes and Path(config.data.path).is_relative_to(WorkspacePaths.scenes):
        blank = encode_pixels(np.zeros((scenes.resolution, scenes.resolution, 3), np.uint8))
        return _Data([(blank, [])], 2, scenes.train_images)
    source = open_source(config.data.path, config.data, base=paths.root)
    records = (record for record in source.records() if isinstance(record, Sample))
    if not (samples := list(_readable(islice(records, _SAMPLES)))):
        raise CapsightError(f"{config.data.path}: no image was read. Run `capsight inspect` on it.")
    # Listing a large source takes long, so only a run that is counted in epochs waits for it.
    images = (
        len(samples) + sum(r.split == "train" for r in records) if config.train.epochs else None
    )
    return _Data(samples, max(2, len(source.classes)), images)


def _readable(samples: Iterator[Sample]) -> Iterator[tuple[bytes, list[str]]]:
    for sample in samples:
        try:
            content = sample.image if isinstance(sample.image, bytes) else sample.image.read()
            open_image(content)
        except CapsightError:
            continue
        yield content, list(sample.captions)
