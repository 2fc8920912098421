"""Learning-rate schedules, as pure functions of the step."""

import math

from capsight.config.schema import TrainConfig
from capsight.config.sections.images import ImagesConfig
from capsight.config.sections.optimizer import ScheduleConfig

_RESOLUTION_STEP = 16


def total_steps(train: TrainConfig, epoch_size: int) -> int:
    return train.steps or math.ceil((train.epochs or 0) * epoch_size / train.batch_size)


def in_steps(config: ScheduleConfig, steps_per_epoch: float, total: int) -> ScheduleConfig:
    """The same schedule with its epochs turned into steps."""
    epochs = list(config.drop_epochs)
    if period := config.drop_every_epochs:
        epochs += [period * n for n in range(1, math.ceil(total / steps_per_epoch / period))]
    drops = [math.ceil(epoch * steps_per_epoch) for epoch in epochs]
    warmup = config.warmup_steps or math.ceil((config.warmup_epochs or 0) * steps_per_epoch)
    counted = {"warmup_steps": warmup, "milestones": (*config.milestones, *drops)}
    cleared = {"warmup_epochs": None, "drop_epochs": (), "drop_every_epochs": None}
    return config.model_copy(update=counted | cleared)


def rate_multiplier(
    config: ScheduleConfig, updates_done: int, total_updates: int, lr: float = 1.0
) -> float:
    """The multiplier of the next update; so the first update, in a plain warm-up, has rate 0."""
    start, peak = (1.0, config.max_lr / lr) if config.max_lr else (0.0, 1.0)
    if updates_done < config.warmup_steps:
        return start + (peak - start) * updates_done / config.warmup_steps
    progress = (updates_done - config.warmup_steps) / max(1, total_updates - config.warmup_steps)
    match config.name:
        case "cosine":
            return peak * (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return peak * (1 - progress)
        case "multistep":
            return peak * config.gamma ** sum(updates_done >= step for step in config.milestones)
        case "none":
            return peak


def resolution_at(config: ImagesConfig, updates_done: int, total_updates: int) -> int:
    """A step's image size. It rises in few stages, since each size has kernels chosen again."""
    if config.start_resolution is None:
        return config.resolution
    sizes = range(config.start_resolution, config.resolution, _RESOLUTION_STEP)
    stage = math.floor(len(sizes) * updates_done / (config.rise_share * total_updates))
    return sizes[stage] if stage < len(sizes) else config.resolution
