"""The training loop, counted in steps."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from capsight.bundle import Bundle
from capsight.config.optimizer import OptimizerConfig
from capsight.config.schema import RuntimeConfig, TrainConfig
from capsight.data.sampling import ExampleStream
from capsight.errors import CapsightError
from capsight.interrupts import uninterrupted
from capsight.models.hardware import Hardware, place
from capsight.training.batches import TrainingBatches, choose_workers, prefetch
from capsight.training.execution import executing
from capsight.training.loggers import Logger
from capsight.training.optimizer import Optimizer
from capsight.training.schedules import in_steps, total_steps


class DivergedError(CapsightError):
    def __init__(self, finding: str) -> None:
        self.finding = finding
        super().__init__(
            f"{finding} Lower optimizer.lr and optimizer.backbone_lr, "
            "or lengthen optimizer.schedule.warmup_steps."
        )


@dataclass(frozen=True)
class Job:
    """What is trained, on what. Pretraining, baselines, fine-tuning and detection are all jobs."""

    network: nn.Module
    """From images and targets to sums of losses. Its backbone is `visual["cnn"]`."""
    batch_at: Callable[[int], Sequence[tuple[Any, Any, list[int]]]]
    """A step's passes, each of pixels, targets and rows."""
    normalize: Callable[[Any, torch.device], Any]
    epoch_size: int
    train: TrainConfig
    optimizer: OptimizerConfig
    optimizer_state: Mapping[str, Tensor] | None = None

    @classmethod
    def of(
        cls, bundle: Bundle, stream: ExampleStream, train: TrainConfig, optimizer: OptimizerConfig
    ) -> "Job":
        batches = TrainingBatches(stream, train, bundle.network.architecture)
        normalize, state = bundle.preprocessing.normalize, bundle.optimizer_state
        return cls(bundle.network, batches, normalize, stream.epoch_size, train, optimizer, state)

    @property
    def steps(self) -> int:
        return total_steps(self.train, self.epoch_size)


class Check(NamedTuple):
    """Run every so many steps, and after the last. Takes the step, and gives metrics."""

    every: int
    run: Callable[[int], Mapping[str, float]]


def training_step(
    network: nn.Module,
    optimizer: Optimizer,
    passes: Sequence[tuple[Any, Any]],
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
    job: Job,
    runtime: RuntimeConfig,
    hardware: Hardware,
    loggers: Sequence[Logger],
    checks: Sequence[Check] = (),
    on_interrupt: Callable[[Optimizer], None] | None = None,
) -> Optimizer:
    """Train the job's network in place. `on_interrupt` finds it between two updates."""
    device, config, steps = hardware.device, job.train, job.steps
    torch.backends.cudnn.deterministic = config.cudnn_deterministic
    # Benchmarking may pick other kernels on another run, which would undo determinism.
    torch.backends.cudnn.benchmark = config.cudnn_benchmark and not config.cudnn_deterministic
    torch.manual_seed(config.seed)
    network = place(job.network, device).train()
    optimizer = _optimizer_for(job, hardware)
    first, workers = optimizer.updates_done, choose_workers(runtime.workers, device)
    batches = prefetch(job.batch_at, range(first, steps), workers, device)

    window = _Window(config.batch_size)
    backbone = network.get_submodule("visual.cnn")
    with (
        _told_of_interrupts(on_interrupt, optimizer),
        executing(backbone, config),
        torch.enable_grad(),
    ):
        for step, batch in enumerate(batches, start=first + 1):
            passes = [(job.normalize(pixels, device), t.to(device)) for pixels, t, _ in batch]
            with uninterrupted():
                window.add(training_step(network, optimizer, passes, hardware))

            metrics: dict[str, float] = {}
            if step % runtime.log_every == 0 or step in (first + 1, steps):
                figures = window.close() | {"epoch": step * config.batch_size / job.epoch_size}
                metrics |= {f"train/{name}": value for name, value in figures.items()}
                metrics |= {f"lr/{part}": rate for part, rate in optimizer.rates.items()}
                _require_finite_loss(step, metrics)
            for check in (c for c in checks if step % c.every == 0 or step == steps):
                started = time.perf_counter()
                # A check must not shift the dropout that follows it.
                with torch.random.fork_rng([device] if device.type == "cuda" else []):
                    metrics |= check.run(step)
                network.train()
                window.exclude(time.perf_counter() - started)
                _require_finite_loss(step, metrics)
            for logger in loggers if metrics else ():
                logger.log(step, metrics)
    network.eval()
    return optimizer


@contextmanager
def _told_of_interrupts(
    listener: Callable[[Optimizer], None] | None, optimizer: Optimizer
) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if listener and optimizer.updates_done:
            listener(optimizer)
        raise


def _optimizer_for(job: Job, hardware: Hardware) -> Optimizer:
    schedule = in_steps(job.optimizer.schedule, job.epoch_size / job.train.batch_size, job.steps)
    config = job.optimizer.model_copy(update={"schedule": schedule})
    optimizer = Optimizer(job.network, config, job.steps, hardware)
    if job.optimizer_state:
        optimizer.load(job.optimizer_state)
    if optimizer.updates_done >= job.steps:
        raise CapsightError(
            f"start_from is at step {optimizer.updates_done}, and this run ends at {job.steps}. "
            "Raise train.steps or train.epochs."
        )
    return optimizer


def _require_finite_loss(step: int, metrics: dict[str, float]) -> None:
    for name in ("train/loss", "val/loss"):
        if not math.isfinite(metrics.get(name, 0)):
            raise DivergedError(f"Training diverged: {name} is {metrics[name]} at step {step}.")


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
