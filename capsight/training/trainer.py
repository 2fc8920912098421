"""The training loop, counted in steps."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capsight.config.schema import TrainConfig
from capsight.config.sections.optimizer import OptimizerConfig
from capsight.config.sections.runtime import RuntimeConfig
from capsight.data.sampler import ExampleStream
from capsight.errors import CapsightError, Paused
from capsight.inference.bundle import Bundle
from capsight.models.hardware import Hardware, place
from capsight.training.checkpoint_manager import CheckpointManager, StepDecision
from capsight.training.distributed.ddp import broadcast, replicated
from capsight.training.distributed.world import SINGLE_PROCESS, World
from capsight.training.execution import executing
from capsight.training.faults import TRAINING_MEMORY, DivergedError, explained_faults
from capsight.training.loading.batches import InputSource, MicroBatch, TrainingBatches
from capsight.training.loading.data_loader import choose_workers, prefetch
from capsight.training.loading.frozen_features import Frozen
from capsight.training.loading.transfers import Transfers
from capsight.training.loggers import Logger
from capsight.training.optim.optimizer import Optimizer
from capsight.training.optim.schedules import in_steps, total_steps
from capsight.training.running_metrics import RunningMetrics
from capsight.training.step import MicroBatches, training_step
from capsight.training.utilization import peak_tflops, training_flops
from capsight.utils.interrupts import uninterrupted


@dataclass(frozen=True)
class Job:
    """What is trained, on what. Pretraining, baselines, fine-tuning and detection are all jobs."""

    network: nn.Module
    """The module from images and targets to sums of losses. Its backbone is `visual["cnn"]`."""
    source: InputSource
    train: TrainConfig
    optimizer: OptimizerConfig
    optimizer_state: dict[str, Tensor] | None = None
    world: World = SINGLE_PROCESS

    @classmethod
    def of(
        cls,
        bundle: Bundle,
        stream: ExampleStream,
        train: TrainConfig,
        optimizer: OptimizerConfig,
        world: World = SINGLE_PROCESS,
        frozen: Frozen | None = None,
    ) -> "Job":
        source = TrainingBatches(bundle, stream, train, world, frozen)
        return cls(bundle.network, source, train, optimizer, bundle.optimizer_state, world)

    @property
    def steps(self) -> int:
        return total_steps(self.train, self.source.epoch_size)


class Callback(NamedTuple):
    """Work for every so many steps, and after the last. `run` maps the step to metrics."""

    every: int
    run: Callable[[int], Mapping[str, float]]
    stops: Callable[[int], bool] | None = None
    """Says afterwards whether training ends at this step. All ranks must agree."""


def train(
    job: Job,
    runtime: RuntimeConfig,
    hardware: Hardware,
    loggers: Sequence[Logger],
    callbacks: Sequence[Callback] = (),
    manager: CheckpointManager | None = None,
) -> Optimizer:
    """Train the job's network in place. With a checkpoint manager, the run can be resumed."""
    config = job.train
    gpus = [hardware.device] if hardware.device.type == "cuda" else []
    with explained_faults(TRAINING_MEMORY), torch.random.fork_rng(gpus):
        network = place(job.network, hardware.device).train()
        loop = _Loop(job, runtime, hardware, loggers, callbacks, manager)
        with (
            replicated(network, config, job.world) as replica,
            executing(network, config, hardware),
            torch.enable_grad(),
        ):
            try:
                loop.run(replica)
            finally:
                if manager:
                    manager.wait()
    if loop.optimizer.ema:
        loop.optimizer.ema.apply()
    network.eval()
    return loop.optimizer


class _Loop:
    def __init__(
        self,
        job: Job,
        runtime: RuntimeConfig,
        hardware: Hardware,
        loggers: Sequence[Logger],
        callbacks: Sequence[Callback],
        manager: CheckpointManager | None,
    ) -> None:
        self._job, self._runtime, self._hardware = job, runtime, hardware
        self._loggers, self._callbacks, self._manager = loggers, callbacks, manager
        self._resumed = manager.resumed if manager else None
        self._last_step = job.steps
        self._transfers = Transfers(job.source, hardware.device)
        self._peak_tflops = runtime.peak_tflops or peak_tflops(hardware)
        self._flops: dict[torch.Size, float] = {}
        self.optimizer = optimizer_for(job, runtime, hardware)
        if self._resumed and job.optimizer_state:
            # It maps the checkpoint's file, which NFS would then refuse to prune.
            job.optimizer_state.clear()
        done = self.optimizer.updates_done
        if done >= job.steps and not self._resumed:
            raise CapsightError(
                f"start_from is at step {done}, and this run ends at {job.steps}. "
                "Raise train.steps or train.epochs."
            )
        self._also_reported = {job.steps} if self._resumed else {done + 1, job.steps}
        self._running = RunningMetrics(
            job.train.batch_size,
            job.world,
            job.source.names,
            skips_overflows=hardware.precision == "fp16",
            earlier=self._resumed.unreported if self._resumed else (),
        )

    def run(self, replica: nn.Module) -> None:
        job, device, optimizer = self._job, self._hardware.device, self.optimizer
        if self._resumed:
            self._run_callbacks()  # A step is saved before it is checked.
        steps = range(optimizer.updates_done, job.steps)
        batches = prefetch(job.source, steps, choose_workers(self._runtime.workers, device), device)
        while optimizer.updates_done < self._last_step:
            # During a check nothing is unsaved, so only here must a signal wait.
            with uninterrupted() as signals:
                verdict = self._until_a_pause(replica, batches, signals)
            if verdict.interrupted:
                raise KeyboardInterrupt
            if verdict.out_of_time and optimizer.updates_done < job.steps:
                raise Paused(
                    f"runtime.time_limit_minutes is used up, and step {optimizer.updates_done} is "
                    "saved. Run the same command again to resume."
                )
            self._run_callbacks()

    def _until_a_pause(
        self, replica: nn.Module, batches: Iterator[Sequence[MicroBatch]], signals: list[int]
    ) -> StepDecision:
        while True:
            step, manager = self._step(replica, batches), self._manager
            verdict = (
                manager.verdict(step, bool(signals))
                if manager
                else StepDecision(False, bool(signals))
            )
            stops = verdict.interrupted or verdict.out_of_time
            pauses = stops or step == self._job.steps or bool(self._due_callbacks())
            if manager and (verdict.save or pauses):
                manager.save(step, self.optimizer, self._running)
            if manager and stops:
                manager.stop_together()
            if pauses:
                return verdict

    def _step(self, replica: nn.Module, batches: Iterator[Sequence[MicroBatch]]) -> int:
        job, optimizer, started = self._job, self.optimizer, time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - started
        micro_batches = self._transfers(batch)
        at_peak = self._seconds_at_peak(micro_batches)
        metrics = training_step(
            replica, optimizer, micro_batches, self._hardware, job.train.seed, job.world
        )
        step = optimizer.updates_done
        self._running.add(step, metrics, waited, at_peak)
        if step % self._runtime.log_every == 0 or step in self._also_reported:
            means = self._running.close() | {
                "epoch": step * job.train.batch_size / job.source.epoch_size
            }
            if self._manager:
                means["seconds_saving"] = self._manager.seconds_saving
            rates = {f"lr/{part}": rate for part, rate in optimizer.rates.items()}
            self._log({f"train/{name}": value for name, value in means.items()} | rates)
        return step

    def _seconds_at_peak(self, micro_batches: MicroBatches) -> float:
        """The step's time at peak speed. FLOPs are counted once for each shape of images."""
        if not self._peak_tflops:
            return 0.0
        flops = 0.0
        for inputs, targets in micro_batches:
            if (shape := getattr(inputs, "shape", torch.Size())) not in self._flops:
                self._flops[shape] = training_flops(
                    self._job.network, inputs, targets, self._hardware
                )
            flops += self._flops[shape]
        return flops / (1e12 * self._peak_tflops)

    def _due_callbacks(self) -> list[Callback]:
        step = self.optimizer.updates_done
        return [c for c in self._callbacks if step % c.every == 0 or step == self._job.steps]

    def _run_callbacks(self) -> None:
        network, step, started = self._job.network, self.optimizer.updates_done, time.perf_counter()
        self._running.settle()
        metrics: dict[str, float] = {}
        with ema.applied() if (ema := self.optimizer.ema) else nullcontext():
            if self._job.world.world_size > 1:
                broadcast(0, list(network.buffers()))
            due = self._due_callbacks()
            for callback in due:
                metrics |= callback.run(step)
                network.train()
                if not math.isfinite(loss := metrics.get("val/loss", 0)):
                    raise DivergedError("val/loss", loss, step, self._job.source.names(step - 1))
                if callback.stops and callback.stops(step):
                    self._last_step = step
                    # As after any last step, the others run too.
                    due += [other for other in self._callbacks if other not in due]
        self._log(metrics)
        self._running.exclude(time.perf_counter() - started)

    def _log(self, metrics: Mapping[str, float]) -> None:
        for logger in self._loggers if metrics else ():
            logger.log(self.optimizer.updates_done, metrics)


def optimizer_for(job: Job, runtime: RuntimeConfig, hardware: Hardware) -> Optimizer:
    schedule = in_steps(
        job.optimizer.schedule, job.source.epoch_size / job.train.batch_size, job.steps
    )
    config = job.optimizer.model_copy(update={"schedule": schedule})
    zero_group = job.world if runtime.shard_optimizer else SINGLE_PROCESS
    optimizer = Optimizer(job.network, config, job.steps, hardware, zero_group)
    if job.optimizer_state:
        optimizer.load(job.optimizer_state)
    return optimizer
