"""When a run checkpoints, and when it stops."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from capsight.config.sections.runtime import ResumeConfig
from capsight.training.checkpoints import CheckpointWriter, TrainerState
from capsight.training.distributed.world import World, all_reduce_sum
from capsight.training.optim.optimizer import Optimizer
from capsight.training.running_metrics import RunningMetrics

_COST_SHARE, _FEWEST_SECONDS, _MOST_SECONDS = 0.01, 15.0, 1800.0


def interval_for(cost: float) -> float:
    """The seconds between checkpoints at which each one's cost is 1% of the time."""
    return min(_MOST_SECONDS, max(_FEWEST_SECONDS, cost / _COST_SHARE))


class StepDecision(NamedTuple):
    save: bool = False
    interrupted: bool = False
    out_of_time: bool = False


class Limits(NamedTuple):
    deadline: float | None = None
    """The time to stop, as `time.time()`."""
    stop_file: Path | None = None
    """Stands in for a signal, which cannot reach a cluster's workers."""


class CheckpointManager:
    """Decides when to save and stop. Only the first rank has a writer, and goes by its clock."""

    def __init__(
        self,
        config: ResumeConfig,
        world: World,
        writer: CheckpointWriter | None,
        resumed: TrainerState | None = None,
        limits: Limits | None = None,
        before_saving: Callable[[], None] | None = None,
    ) -> None:
        self.resumed = resumed
        self._config, self._world, self._writer = config, world, writer
        self._limits, self._before_saving = limits or Limits(), before_saving
        self._started = self._last_saved = self._last_step = time.monotonic()
        self._seconds_copying = self.seconds_saving = 0.0
        """How long this attempt has waited for checkpoints so far."""

    @property
    def seconds(self) -> float:
        """The duration of the work that was kept, over all attempts."""
        return time.monotonic() - self._started + (self.resumed.seconds if self.resumed else 0)

    def verdict(self, step: int, is_signalled: bool) -> StepDecision:
        """Whether to save or stop after this step. All ranks must ask, and get one answer."""
        local = self._judged(step) if self._writer else StepDecision()
        votes = [local.save, local.interrupted or is_signalled, local.out_of_time]
        return StepDecision(*map(bool, all_reduce_sum(votes, self._world)))

    def save(self, step: int, optimizer: Optimizer, running: RunningMetrics) -> None:
        # First, so that weights that are not finite never replace good ones.
        reached = TrainerState(step, self.seconds, running.settle())
        started = time.monotonic()
        self.wait()
        free = time.monotonic()
        state = optimizer.state(copy=self._config.in_background)
        if self._writer:
            if self._before_saving:
                self._before_saving()
            self._writer.save(reached, state)
        self._last_saved = time.monotonic()
        self.seconds_saving += self._last_saved - started
        self._seconds_copying = (self._last_saved - free) * self._config.in_background

    def stop_together(self) -> None:
        """A launcher kills all ranks once one has left, so none leaves before the write is done."""
        self.wait()
        all_reduce_sum([0], self._world)

    def wait(self) -> None:
        if self._writer:
            self._writer.wait()

    def _judged(self, step: int) -> StepDecision:
        assert self._writer
        self._writer.raise_any_failure()
        now, (deadline, stop_file) = time.monotonic(), self._limits
        # Judged by when the next step would end, so that the interval is not overrun.
        step_seconds, self._last_step = now - max(self._last_step, self._last_saved), now
        seconds, steps = self._config.every_seconds, self._config.every_steps
        if seconds == "auto":
            seconds = interval_for(self._seconds_copying + self._writer.seconds_writing)
        is_due = bool(seconds and now + step_seconds - self._last_saved >= seconds)
        return StepDecision(
            save=is_due or bool(steps and step % steps == 0),
            interrupted=bool(stop_file and stop_file.exists()),
            out_of_time=bool(deadline and time.time() >= deadline),
        )
