"""A task's few settings, as the trainer's."""

import math
from collections.abc import Mapping

from capsight.config.optimizer import LookaheadConfig, OptimizerConfig, ScheduleConfig
from capsight.config.schema import TrainConfig
from capsight.config.tasks import Trained


def recipe(task: Trained, images: int) -> tuple[TrainConfig, OptimizerConfig]:
    steps = math.ceil(task.epochs * images / task.batch_size)
    sizes = {"batch_size": task.batch_size, "micro_batch_size": task.micro_batch_size}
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
    # Unchecked, since a detector may take one image at a time.
    return TrainConfig(steps=steps, seed=task.seed).model_copy(update=sizes), optimizer


class History:
    """A logger that keeps the curves, for the task's folder."""

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        # Without the clock, so that the same result is the same bytes.
        self.rows.append({"step": step} | {k: v for k, v in metrics.items() if "second" not in k})
