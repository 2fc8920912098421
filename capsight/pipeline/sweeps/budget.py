"""The recipes that `capsight run --budget` tries, from the cheapest to the dearest."""

import re
from typing import Any

from capsight.config.schema import Config
from capsight.config.sweep_file import Sweep
from capsight.errors import CapsightError, printable

_SECONDS = {"h": 3600, "m": 60, "s": 1}
_PART = re.compile(
    r"(\d{1,6}(?:\.\d+)?)\s*(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
)
_EPOCHS = 6


def budget_seconds(budget: str) -> float:
    text = str(budget).strip().lower()
    seconds = sum(float(number) * _SECONDS[unit[0]] for number, unit in _PART.findall(text))
    if _PART.sub("", text) or not seconds:
        raise CapsightError(
            f"The budget cannot be {printable(repr(budget))}. Give a time such as 30m, 2h or 1h30m."
        )
    return seconds


def _last_blocks(count: int, lr: float, micro_batch_size: int) -> dict[str, Any]:
    return {
        "model.backbone.trained_blocks": count,
        "optimizer.backbone_lr": lr,
        "train.epochs": _EPOCHS,
        "train.micro_batch_size": micro_batch_size,
        "train.checks.every_epochs": 1,
    }


def recipes(config: Config, overrides: dict[str, Any]) -> Sweep:
    """A sweep over them, chosen by the metric that the run chooses its weights by."""
    best = config.train.checks.keep_best
    kind, _, rest = (best.metric if best else "").partition("/")
    if not (config.model.backbone.frozen and best and kind == "check"):
        raise CapsightError(
            "A budget is spent on training more of a frozen backbone, for as long as a check "
            "gains by it. Use it with the preset search or search_small; to limit the time of any "
            "other run, set runtime.time_limit_minutes."
        )
    if (task := rest.partition("/")[0]) not in config.evaluate:
        raise CapsightError(
            f"A budget compares its trials by evaluate.{task}, which is missing. Copy "
            f"train.checks.tasks.{task} there."
        )
    variants = {
        "frozen": {},
        "last block": _last_blocks(1, 2e-4, 128),
        "last 4 blocks": _last_blocks(4, 5e-5, 32),
    }
    return Sweep(
        name="budget", metric=f"eval/{rest}", better=best.better, set=overrides, variants=variants
    )
