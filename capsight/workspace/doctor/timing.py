"""Times the real model, in a process of its own, since it may exhaust the memory."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from capsight.config.schema import Config
from capsight.config.sections.towers import backbone_family
from capsight.config.tokens import END, SPECIAL_PIECES, START
from capsight.data.images import encode_pixels, open_image
from capsight.data.io.locations import image_bytes
from capsight.data.prepare.splits import with_expected_splits
from capsight.data.readers import open_source
from capsight.data.samples import Sample
from capsight.data.shards import Shards, is_prepared
from capsight.data.transforms.augmentation import Pixels, augment, finish
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.encoders import BackboneEncoder, TextTowerEncoder
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.features import bytes_per_image
from capsight.models.adaptation import adapt
from capsight.models.backbones.base import Features
from capsight.models.backbones.stem import StemTokens
from capsight.models.family import Annotation
from capsight.models.hardware import choose_hardware, to_device
from capsight.models.towers import NO_TOWERS, has_published_text, published_sources
from capsight.models.weights import distinct_weights, on_host
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.pinned import open_start
from capsight.plugins import OBJECTIVES
from capsight.training.execution import executing
from capsight.training.faults import TRAINING_MEMORY, explained_faults
from capsight.training.loading.frozen_features import fixed_view
from capsight.training.optim.optimizer import Optimizer
from capsight.training.step import training_step
from capsight.utils.terminal import report

_SAMPLES, _FROZEN_SAMPLES, _MOST_COUNTED = 32, 8, 50_000
_SECONDS_OF_TIMING, _FEWEST_ROUNDS, _MOST_ROUNDS = 2, 2, 20
_PIECES_PER_WORD, _USUAL_WORDS = 1.2, 11


class Timing(NamedTuple):
    """Durations in seconds."""

    usual: float = 0.0
    least: float = 0.0
    most: float = 0.0

    def times(self, factor: float) -> "Timing":
        return Timing(*(factor * seconds for seconds in self))


class Measurements(NamedTuple):
    step: Timing
    """The duration of one micro-batch and an update."""
    frozen: Timing
    """The duration of the one pass of the frozen towers, for an image with its captions."""
    cache_bytes: int
    """The cache's size for an image with its captions."""
    pass_seconds: float
    update_seconds: float
    loading_seconds: float
    """The loading time for one image, on one core."""
    host_bytes: int
    gpu_bytes: int
    model_bytes: int
    checkpoint_bytes: int
    images: int | None
    """The number of images in the training split, if that is known yet."""
    val_images: int
    precisions: dict[str, str]
    """The precision of each frozen tower that has a choice."""


class _DataSample(NamedTuple):
    samples: list[tuple[bytes, list[str]]]
    classes: int
    images: int | None
    val_images: int = 0
    texts_per_image: float = 1.0
    """Distinct ones: some datasets repeat most of their captions."""


def run_trial(
    paths: WorkspacePaths, config: Config, pass_size: int
) -> Measurements | CapsightError:
    try:
        with explained_faults(TRAINING_MEMORY):
            return _measure(paths, config, pass_size)
    except CapsightError as error:
        return CapsightError(str(error))  # Raised, it would arrive inside a traceback.


def _measure(paths: WorkspacePaths, config: Config, pass_size: int) -> Measurements:
    data, random = _some_data(paths, config), np.random.default_rng(0)
    samples = list(islice(cycle(data.samples), pass_size))
    started = time.perf_counter()
    pixels = Pixels.of([augment(image, config.images, random) for image, _ in samples])
    loading = (time.perf_counter() - started) / pass_size

    hardware = choose_hardware(config.runtime.device, config.train.precision)
    device, objective = hardware.device, OBJECTIVES.load(config.model.objective)
    bundle = _stand_in(
        paths, config, objective.output_size(config.model, config.vocabulary.pieces, data.classes)
    )
    network = bundle.network.place(device).train()
    most = None if config.train.captions_per_image == "all" else config.train.captions_per_image
    texts = [captions[:most] or [""] for _, captions in samples]
    annotations = [
        [Annotation(_tokens(text, config), [1], (0,), text) for text in image_texts]
        for image_texts in texts
    ]
    inputs: Any = finish(bundle.preprocessing, pixels, device)

    passes, cache_bytes, features = [Timing()], 0, FeatureCache((), 0, report)
    has_cache = config.runtime.feature_cache_gb > 0
    if has_cache and network.has_frozen_pass and fixed_view(config.images, bundle.preprocessing):
        few = inputs[:_FROZEN_SAMPLES]
        images = BackboneEncoder(features, network.eval(), bundle.preprocessing)
        images.check(range(len(few)), lambda places: [few[places]])
        images(few[:1])  # The first call loads the converted tower.
        passes.append(_timed(lambda: images(few).pooled).times(1 / len(few)))
        passes.append(Timing(loading, loading, loading))
        shapes = (
            network.map_shape or (network.pooled_size, 1, 1),
            (network.pooled_size,),
        )
        inputs = Features(*(torch.randn(pass_size, *shape, device=device) for shape in shapes))
        if images.stem:
            tokens = images.stem(few[:1]).tokens
            inputs = StemTokens(tokens.repeat(pass_size, 1, 1))
        loading, cache_bytes = 0.0, bytes_per_image(network)
    if has_cache and (tower := network.frozen_text_tower):
        distinct = list({text: None for _, captions in data.samples for text in captions or [""]})
        each, some = data.texts_per_image, distinct[: 2 * _FROZEN_SAMPLES]
        encoder = TextTowerEncoder(features, network.eval())
        encoder.check(some, lambda sample: [encoder.ids(sample)])
        encoder(some[:1])
        passes.append(_timed(lambda: encoder(some)).times(each / len(some)))
        annotations = [
            [n._replace(text_features=torch.randn(tower.width)) for n in of_image]
            for of_image in annotations
        ]
        cache_bytes += round(4 * tower.width * each)
    frozen = Timing(*map(sum, zip(*passes, strict=True)))

    network.train()
    one_pass = (inputs, to_device(network.objective.targets(annotations), device))
    optimizer = Optimizer(network, config.optimizer, sys.maxsize, hardware)

    def seconds_for(micro_batches: int) -> Timing:
        batch = [one_pass] * micro_batches
        return _timed(lambda: training_step(network, optimizer, batch, hardware)["loss"])

    with executing(network, config.train, hardware):
        training_step(network, optimizer, [one_pass], hardware)
        step = seconds_for(1)
        single = step.usual
        each = single if pass_size >= config.train.batch_size else seconds_for(2).usual - single
    each = min(single, max(each, single / 2))

    copy = config.runtime.resume.in_background
    copies = (on_host(bundle.progress(), copy), optimizer.state(copy))
    return Measurements(
        step,
        frozen,
        cache_bytes,
        pass_seconds=each,
        update_seconds=single - each,
        loading_seconds=loading,
        host_bytes=peak_host_bytes(),
        gpu_bytes=torch.cuda.max_memory_reserved() if device.type == "cuda" else 0,
        model_bytes=sum(tensor.nbytes for tensor in distinct_weights(network).values()),
        checkpoint_bytes=sum(tensor.nbytes for copy in copies for tensor in copy.values()),
        images=data.images,
        val_images=data.val_images,
        precisions={runner.name: runner.precision for runner in features.runners.values()},
    )


def _stand_in(paths: WorkspacePaths, config: Config, outputs: int) -> Bundle:
    """The run's network, with random weights wherever the real ones would be a download."""
    model, towers = config.model, NO_TOWERS
    if config.start_from and (
        backbone_family(model.backbone.name) == "hf" or has_published_text(model)
    ):
        towers = open_start(paths, config.start_from).network.towers
    sources = [source for source in published_sources(model, paths.root) if source.repository]
    towers = towers.completed(model, paths.root, all(source.is_at_hand() for source in sources))
    bundle = replace(Bundle.blank(config, outputs, towers), start_from=config.start_from)
    for tower, settings in bundle.network.configured_towers():
        adapt(tower, settings)
    return bundle


def _timed(work: Callable[[], torch.Tensor]) -> Timing:
    times: list[float] = []
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and sum(times) >= _SECONDS_OF_TIMING:
            break
        started = time.perf_counter()
        work().sum().item()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return Timing(median(times), min(times), max(times))


def peak_host_bytes() -> int:
    import resource  # Not on Windows.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _tokens(caption: str, config: Config) -> list[int]:
    """Tokens, as many as the caption is likely to get, since there may be no vocabulary yet."""
    words = len(caption.split()) or _USUAL_WORDS
    count = min(math.ceil(_PIECES_PER_WORD * words), config.tokenize.max_length - 2)
    return [START, *[len(SPECIAL_PIECES)] * count, END]


def _some_data(paths: WorkspacePaths, config: Config) -> _DataSample:
    if is_prepared(paths.prepared):
        shards = Shards(paths.prepared, "train")
        rows = range(0, len(shards), math.ceil(len(shards) / _SAMPLES))
        samples = [(shards.value(row, "image"), shards.value(row, "captions")) for row in rows]
        some = islice(chain.from_iterable(shards.column_by_shard("captions")), _MOST_COUNTED)
        sizes = len(shards), len(Shards(paths.prepared, "val"))
        return _DataSample(
            samples, max(2, len(shards.classes)), *sizes, _texts_per_image(list(some))
        )
    scenes = config.generate.get("scenes")
    if scenes and Path(config.data.path).is_relative_to(WorkspacePaths.scenes):
        blank = encode_pixels(np.zeros((scenes.resolution, scenes.resolution, 3), np.uint8))
        return _DataSample([(blank, [])], 2, scenes.train_images)
    source = open_source(config.data.path, config.data, base=paths.root)
    source = with_expected_splits(source, config.data)
    records = (record for record in source.records() if isinstance(record, Sample))
    if not (samples := list(_readable(islice(records, _SAMPLES)))):
        raise CapsightError(f"{config.data.path}: no image was read. Run `capsight inspect` on it.")
    # Listing a large source takes long, so only a run whose length depends on it waits for it.
    if not (config.train.epochs or config.model.backbone.frozen):
        return _DataSample(samples, max(2, len(source.classes)), None)
    counts, captions = Counter[str](), list[Sequence[str]]()
    for record in source.records():
        if isinstance(record, Sample):
            counts[record.split] += 1
            captions += [record.captions] if len(captions) < _MOST_COUNTED else []
    sizes = counts["train"], counts["val"] + counts["test"]
    return _DataSample(samples, max(2, len(source.classes)), *sizes, _texts_per_image(captions))


def _texts_per_image(captions: Sequence[Sequence[str]]) -> float:
    return len(set(chain.from_iterable(captions))) / len(captions)


def _readable(samples: Iterator[Sample]) -> Iterator[tuple[bytes, list[str]]]:
    for sample in samples:
        try:
            content = image_bytes(sample.image)
            open_image(content)
        except CapsightError:
            continue
        yield content, list(sample.captions)
