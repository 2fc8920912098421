"""A task's few settings, as the trainer's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from capsight.config.schema import TrainConfig
from capsight.config.sections.optimizer import LookaheadConfig, OptimizerConfig, ScheduleConfig
from capsight.config.sections.tasks import TrainingSettings
from capsight.errors import CapsightError
from capsight.evaluation.context import EvalContext
from capsight.evaluation.tasks.resuming import TaskProgress
from capsight.models.hardware import choose_hardware
from capsight.training.checkpoint_manager import CheckpointManager
from capsight.training.checkpoints import CheckpointWriter, TrainerState, newest_sound
from capsight.training.faults import TRAINING_MEMORY, DivergedError, OutOfMemoryError
from capsight.training.loggers import ProgressLogger
from capsight.training.optim.schedules import total_steps
from capsight.training.running_metrics import is_timing
from capsight.training.trainer import Callback, Job, train


def recipe(task: TrainingSettings, images: int) -> tuple[TrainConfig, OptimizerConfig]:
    sizes = {"batch_size": task.batch_size, "micro_batch_size": task.micro_batch_size}
    # Unchecked, since a detector may take one image at a time.
    training = TrainConfig(
        steps=None, epochs=task.epochs, seed=task.seed, precision=task.precision
    ).model_copy(update=sizes)
    steps = total_steps(training, images)
    schedule = ScheduleConfig(
        name="multistep" if task.drops else "cosine",
        warmup_steps=min(task.warmup_steps, steps // 4),
        milestones=tuple(math.ceil(round(share * steps, 6)) for share in task.drops),
    )
    optimizer = OptimizerConfig(
        name=task.optimizer,
        lr=task.lr,
        backbone_lr=None,
        weight_decay=task.weight_decay,
        no_decay="",
        clip_norm=None,
        lookahead=LookaheadConfig(enabled=False),
        schedule=schedule,
    )
    return training, optimizer


class History:
    """A logger that keeps the curves, for the task's folder."""

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self.rows or self.rows[-1]["step"] != step:
            self.rows.append({"step": step})
        # Without the clock, so that the same result is the same bytes.
        self.rows[-1] |= {k: v for k, v in metrics.items() if not is_timing(k)}


def train_for_task(
    job: Job, context: EvalContext, folder: Path, callbacks: Sequence[Callback] = ()
) -> History:
    """Trains a task's model, resuming from `folder`. Its errors name the task's settings."""
    history, resume, resumed = History(), context.runtime.resume, None
    progress, checkpoints = TaskProgress(job.network, history.rows), folder / "checkpoints"
    if checkpoint := newest_sound(checkpoints, context.report):
        resumed = TrainerState.load(checkpoint)
        job = replace(job, optimizer_state=progress.restore(checkpoint))
        context.report(f"Resuming this task from step {resumed.step}, in {folder}")
    manager = CheckpointManager(
        resume, job.world, CheckpointWriter(checkpoints, progress, resume), resumed
    )
    loggers = (ProgressLogger(job.steps, context.report), history)
    hardware = context.hardware
    if job.train.precision != "auto":
        hardware = choose_hardware(hardware.device.type, job.train.precision)
    try:
        train(job, context.runtime, hardware, loggers, callbacks, manager)
    except DivergedError as error:
        raise CapsightError(f"{error.finding} Lower this task's lr.") from error
    except OutOfMemoryError as error:
        if error.remedy != TRAINING_MEMORY:
            raise
        raise OutOfMemoryError("Lower this task's micro_batch_size.") from error
    return history
