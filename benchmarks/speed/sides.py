"""Each function sets one side up, and gives a round of its work."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import count, cycle, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from capsight.config.schema import Config
from capsight.inference.bundle import Bundle
from capsight.models.hardware import Hardware, choose_hardware
from capsight.models.virtex.decoding import beam_search
from capsight.training.checkpoints import CheckpointWriter, TrainerState
from capsight.training.execution import executing
from capsight.training.loading.data_loader import choose_workers, prefetch
from capsight.training.loading.transfers import Transfers
from capsight.training.step import training_step
from capsight.training.trainer import Job, optimizer_for
from capsight.utils.process import tune_allocator
from speed import published
from speed.corpus import EPOCH, Corpus

Round = Callable[[], int]
_HELD_BATCHES, _CPU = 5, torch.device("cpu")
_BEAM_IMAGES, _BEAM_SIZE, _BEAM_LENGTH = 8, 5, 16
# Each side has a process of its own, and keeps its settings to the end of that.
_FOR_GOOD = ExitStack()


def _hardware(config: Config) -> Hardware:
    return choose_hardware(config.runtime.device, config.train.precision)


def _endless(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from batches


def _rounds(step: Callable[[], object], steps: int, images: int) -> Round:
    def work() -> int:
        for _ in range(steps):
            step()
        return steps * images

    return work


def _plain_loader(corpus: Corpus, config: Config, workers: int) -> Iterator[published.Batch]:
    samples = corpus.samples(EPOCH * (1 + 100 * workers))
    files = published.CaptionedFiles(samples, corpus.tokenizer(), config.images.resolution)
    options = {"num_workers": workers, "pin_memory": bool(workers) and torch.cuda.is_available()}
    return _endless(
        DataLoader(files, config.train.batch_size, True, collate_fn=published.collate, **options)
    )


def _job(corpus: Corpus, config: Config, images: str = "whole") -> tuple[Bundle, Job]:
    bundle = Bundle.untrained(config, corpus.tokenizer())
    return bundle, Job.of(bundle, corpus.stream(config, images), config.train, config.optimizer)


def plain_training(corpus: Corpus, config: Config, steps: int, with_loader: bool = False) -> Round:
    device = (hardware := _hardware(config)).device
    half = device.type == "cuda" and hardware.precision != "fp32"
    trainer = published.Trainer(config, device, half)
    batches = _plain_loader(corpus, config, choose_workers(None, device) * with_loader)
    if not with_loader:
        batches = cycle(
            [tuple(t.to(device) for t in item) for item in islice(batches, _HELD_BATCHES)]
        )
    return _rounds(lambda: trainer.step(next(batches)), steps, config.train.batch_size)


def our_training(
    corpus: Corpus, config: Config, steps: int, with_loader: bool = False, saves: bool = False
) -> Round:
    (bundle, job), hardware = _job(corpus, config), _hardware(config)
    network, device = bundle.network.place(hardware.device).train(), hardware.device
    torch.backends.cudnn.benchmark = True
    optimizer = optimizer_for(job, config.runtime, hardware)
    _FOR_GOOD.enter_context(executing(network, config.train, hardware))
    loaded = prefetch(job.source, range(10**6), choose_workers(None, device) * with_loader, device)
    batches: Iterator[Any] = map(Transfers(job.source, device), loaded)
    if not with_loader:
        batches = cycle(list(islice(batches, _HELD_BATCHES)))
    writer = CheckpointWriter(corpus.folder / "checkpoints", bundle, config.runtime.resume)

    def step() -> None:
        training_step(network, optimizer, next(batches), hardware)
        if saves:
            writer.save(TrainerState(optimizer.updates_done, 0, []), optimizer.state(writer.copies))

    return _rounds(step, steps, config.train.batch_size)


def bare_backbone(config: Config, steps: int) -> Round:
    """torch's own kernels, given capsight's layout and allocator."""
    hardware, size = _hardware(config), config.images.resolution
    tune_allocator()
    torch.backends.cudnn.benchmark = True
    backbone = Bundle.blank(config, 0).network.place(hardware.device).train().backbone
    images = torch.randn(config.train.batch_size, size, size, 3, device=hardware.device)

    def step() -> None:
        backbone.zero_grad()
        with hardware.autocast():
            feature_map = backbone(images.permute(0, 3, 1, 2))
        feature_map.backward(feature_map.detach())

    return _rounds(step, steps, len(images))


def _one_core_loading(batches: Iterator[Any], config: Config) -> Round:
    torch.set_num_threads(1)
    size = config.train.batch_size
    return _rounds(lambda: next(batches), EPOCH // size, size)


def plain_loading(corpus: Corpus, config: Config) -> Round:
    return _one_core_loading(_plain_loader(corpus, config, 0), config)


def our_loading(corpus: Corpus, config: Config, images: str, is_finished: bool = True) -> Round:
    """Finished, it includes what the device does: colour jitter, and making floats."""
    _, job = _job(corpus, config, images)
    tune_allocator()
    batches = (
        [
            job.source.on_device(pixels, _CPU) if is_finished else pixels
            for pixels, _, _ in job.source(step)
        ]
        for step in count()
    )
    return _one_core_loading(batches, config)


def open_clip_loading(corpus: Corpus, config: Config, kind: str) -> Round:
    from open_clip import get_tokenizer
    from open_clip.model_traits import CLIP_TRAITS
    from open_clip_train.data import get_csv_dataset, get_wds_dataset
    from open_clip_train.params import parse_args

    path = corpus.folder / ("pairs.tsv" if kind == "csv" else "pairs.tar")
    sizes = ["--train-num-samples", str(EPOCH), "--batch-size", str(config.train.batch_size)]
    arguments = parse_args(["--train-data", str(path), "--workers", "0", *sizes])
    arguments.distributed, arguments.world_size, arguments.world = False, 1, 0
    augment = published.augmentation(config.images.resolution, flip=True)
    build = get_csv_dataset if kind == "csv" else get_wds_dataset
    data = build(
        arguments, augment, is_train=True, tokenizer=get_tokenizer("RN50"), model_traits=CLIP_TRAITS
    )
    return _one_core_loading(_endless(data.dataloader), config)


def searching(config: Config, is_ours: bool) -> Round:
    """Random weights never choose to end, so both sides write captions of the full length."""
    device = _hardware(config).device
    network = Bundle.blank(config, config.vocabulary.pieces).network.place(device).eval()
    side = config.images.resolution // 32
    feature_map = torch.rand(_BEAM_IMAGES, network.feature_size, side, side, device=device)
    model: Any = network.textual if is_ours else published.Bicaptioner(config).to(device).eval()
    search = beam_search if is_ours else published.beam_search

    def step() -> None:
        found = search(model, feature_map, _BEAM_SIZE, _BEAM_LENGTH)
        longest = max(len(item.tokens) + 2 for item in found) if is_ours else found.shape[1]
        assert longest == _BEAM_LENGTH

    return _rounds(step, 1, _BEAM_IMAGES)
