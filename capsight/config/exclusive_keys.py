"""Overrides that rule out other settings, which would else make them an error."""

from collections.abc import Mapping
from typing import Any

RESNET_FAMILY = ("cifar_resnet", "imagenet_resnet")
_SCHEDULE = "optimizer.schedule"


def displaced(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to put back to nothing. `train.steps=10` should mean 10 steps in any preset."""
    reset: dict[str, Any] = {}
    if overrides.get("train.steps"):
        reset["train.epochs"] = None
    if overrides.get("train.epochs"):
        reset["train.steps"] = None
    if overrides.get(f"{_SCHEDULE}.warmup_steps"):
        reset[f"{_SCHEDULE}.warmup_epochs"] = None
    if overrides.get(f"{_SCHEDULE}.warmup_epochs"):
        reset[f"{_SCHEDULE}.warmup_steps"] = 0
    if overrides.get(f"{_SCHEDULE}.name", "multistep") != "multistep":
        reset |= {f"{_SCHEDULE}.drop_epochs": [], f"{_SCHEDULE}.drop_every_epochs": None}
    if overrides.get("optimizer.name") == "adamw":
        reset |= {"optimizer.nesterov": False, "optimizer.dampening": 0.0}
    if overrides.get("model.backbone.name", RESNET_FAMILY[0]) not in RESNET_FAMILY:
        reset |= {"model.backbone.depth": None, "model.backbone.shortcut": None}
    return {key: value for key, value in reset.items() if key not in overrides}
