"""Learning-rate schedules, as pure functions of the step."""

import math

from capsight.config.schema import ScheduleConfig


def rate_multiplier(config: ScheduleConfig, updates_done: int, total_updates: int) -> float:
    """The multiplier of the next update; so the first update, in a warm-up, has rate 0."""
    if updates_done < config.warmup_steps:
        return updates_done / config.warmup_steps
    progress = (updates_done - config.warmup_steps) / max(1, total_updates - config.warmup_steps)
    match config.name:
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return 1 - progress
        case "multistep":
            return config.gamma ** sum(updates_done >= step for step in config.milestones)
        case "none":
            return 1.0
