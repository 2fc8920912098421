"""The training loop, counted in steps."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from capsight.bundle import Bundle
from capsight.config.schema import Config
from capsight.data.sampling import ExampleStream
from capsight.data.shards import Shards
from capsight.errors import CapsightError
from capsight.models.hardware import Hardware
from capsight.models.network import Network
from capsight.models.targets import Targets
from capsight.training.batches import TrainingBatches, choose_workers, prefetch
from capsight.training.image_pass import ImagePass
from capsight.training.loggers import Logger
from capsight.training.optimizer import Optimizer
from capsight.training.validation import validation_loss


def training_step(
    network: Network,
    optimizer: Optimizer,
    passes: Sequence[tuple[Tensor, Targets]],
    hardware: Hardware,
) -> dict[str, Tensor]:
    """One update. Its figures stay on the device, so that the host need not wait for them."""
    terms = max(1, sum(targets.terms for _, targets in passes))
    losses: dict[str, Tensor] = {}
    for images, targets in passes:
        with hardware.autocast():
            sums = network(images, targets)
        loss = torch.stack(list(sums.values())).sum() / terms
        optimizer.backward(loss)
        parts = {"loss": loss} | {f"loss_{name}": value / terms for name, value in sums.items()}
        losses = {name: losses.get(name, 0) + value.detach() for name, value in parts.items()}
    return losses | {"gradient_norm": optimizer.update()}


def train(
    bundle: Bundle,
    stream: ExampleStream,
    validation: Shards,
    config: Config,
    hardware: Hardware,
    loggers: Sequence[Logger],
) -> None:
    """Train the bundle's network in place."""
    device, runtime, steps = hardware.device, config.runtime, config.train.steps
    torch.backends.cudnn.deterministic = config.train.cudnn_deterministic
    # Benchmarking may pick other kernels on another run, which would undo determinism.
    torch.backends.cudnn.benchmark = (
        config.train.cudnn_benchmark and not config.train.cudnn_deterministic
    )
    torch.manual_seed(config.train.seed)
    network = bundle.network.place(device).train()
    optimizer = Optimizer(network, config.optimizer, steps, hardware)
    image_pass = ImagePass(bundle.preprocessing, runtime, device)
    workers = choose_workers(runtime.workers, device)
    batches = prefetch(
        TrainingBatches(stream, config.train, network.architecture), steps, workers, device
    )

    window = _Window(config.train.batch_size)
    for step, batch in enumerate(batches, start=1):
        passes = [(bundle.preprocessing.normalize(p, device), t.to(device)) for p, t, _ in batch]
        window.add(training_step(network, optimizer, passes, hardware))

        metrics: dict[str, float] = {}
        if step % runtime.log_every == 0 or step in (1, steps):
            figures = window.close() | {"epoch": step * config.train.batch_size / stream.epoch_size}
            metrics |= {f"train/{name}": value for name, value in figures.items()}
            metrics |= {f"lr/{part}": rate for part, rate in optimizer.rates.items()}
        if step % runtime.validate_every == 0 or step == steps:
            started = time.perf_counter()
            losses = validation_loss(bundle, validation, image_pass)
            metrics |= {f"val/{name}": value for name, value in losses.items()}
            window.exclude(time.perf_counter() - started)
        if metrics:
            _require_finite_loss(step, metrics)
            for logger in loggers:
                logger.log(step, metrics)
    network.eval()


def _require_finite_loss(step: int, metrics: dict[str, float]) -> None:
    for name in ("train/loss", "val/loss"):
        if not math.isfinite(metrics.get(name, 0)):
            raise CapsightError(
                f"Training diverged: {name} is {metrics[name]} at step {step}. Lower optimizer.lr "
                "and optimizer.backbone_lr, or lengthen optimizer.schedule.warmup_steps."
            )


class _Window:
    """Means and throughput over the steps since the last report."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._steps: list[dict[str, Tensor]] = []
        self._opened = time.perf_counter()

    def add(self, figures: dict[str, Tensor]) -> None:
        self._steps.append(figures)

    def exclude(self, seconds: float) -> None:
        self._opened += seconds

    def close(self) -> dict[str, float]:
        steps, self._steps = self._steps, []
        means = {name: torch.stack([s[name] for s in steps]).mean().item() for name in steps[0]}
        opened, self._opened = self._opened, time.perf_counter()
        means["images_per_second"] = len(steps) * self._batch_size / (self._opened - opened)
        # fp16 skips the steps that overflow, and their norm is not a figure.
        if not math.isfinite(means["gradient_norm"]):
            del means["gradient_norm"]
        return means
