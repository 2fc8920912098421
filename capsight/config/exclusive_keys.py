"""Overrides that rule out other settings, which would else make them an error."""

from collections.abc import Iterator, Mapping
from typing import Any

from capsight.config.schema import unused_options
from capsight.config.sections.towers import FROM_SCRATCH, FULLY_TRAINED, PINS, RESNET_FAMILY

_SCHEDULE = "optimizer.schedule"
_BACKBONE, _TEXT_TOWER = "model.backbone", "model.contrastive.text_tower"
# While the first is set, the second must have that value.
_EXCLUDED = [
    ("train.steps", "train.epochs", None),
    ("train.epochs", "train.steps", None),
    ("train.single_caption", "train.captions_per_image", 1),
    (f"{_SCHEDULE}.warmup_steps", f"{_SCHEDULE}.warmup_epochs", None),
    (f"{_SCHEDULE}.warmup_epochs", f"{_SCHEDULE}.warmup_steps", 0),
    ("train.checks.every", "train.checks.every_epochs", None),
    ("optimizer.backbone_lr", "optimizer.transformer_lr", None),
    *(
        (f"{tower}.{key}", f"{tower}.{other}", value)
        for tower in (_BACKBONE, _TEXT_TOWER)
        for key, other, value in (
            ("frozen", "trained_blocks", None),
            ("frozen", "lora_rank", None),
            ("trained_blocks", "frozen", False),
            ("lora_rank", "frozen", False),
            ("folder", "revision", None),
        )
    ),
]
_OF_MOMENTUM = {"optimizer.nesterov": False, "optimizer.dampening": 0.0}
_PLUGIN_SETTINGS = {
    "model.objective": "model.settings",
    "model.backbone.name": "model.backbone.settings",
    "data.format": "data.settings",
}


def displaced(given: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys to reset. `train.steps=10` should mean 10 steps in any preset."""
    reset = {key: value for group in _ruled_out(given, current) for key, value in group.items()}
    reset = {key: value for key, value in reset.items() if current.get(key, value) != value}
    for choice, settings in _PLUGIN_SETTINGS.items():
        is_other = given.get(choice, current.get(choice)) != current.get(choice)
        if is_other and any(key.startswith(f"{settings}.") for key in current):
            reset[settings] = {}
    return {key: value for key, value in reset.items() if key not in given}


def _ruled_out(given: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    yield {other: value for key, other, value in _EXCLUDED if given.get(key)}
    if given.get(f"{_SCHEDULE}.name", "multistep") != "multistep":
        yield {f"{_SCHEDULE}.drop_epochs": [], f"{_SCHEDULE}.drop_every_epochs": None}
    if given.get("optimizer.name", "sgd") != "sgd" or given.get("optimizer.momentum") == 0:
        yield _OF_MOMENTUM
    if given.get("optimizer.name", "muon") != "muon":
        yield {"optimizer.muon_max_side": None}
    if given.get("train.captions_per_image", 1) != 1:
        yield {"train.single_caption": False}
    if given.get("model.backbone.name", RESNET_FAMILY[0]) not in RESNET_FAMILY:
        yield {"model.backbone.depth": None, "model.backbone.shortcut": None}
    side, start = given.get("images.resolution"), current.get("images.start_resolution")
    if isinstance(side, int) and isinstance(start, int) and side <= start:
        yield {"images.start_resolution": None}
    for tower in (_BACKBONE, _TEXT_TOWER):
        if given.get(key := f"{tower}.name", current.get(key)) != current.get(key):
            yield {f"{tower}.{pin}": unset for pin, unset in PINS.items()}
    if given.get(f"{_TEXT_TOWER}.name") == FROM_SCRATCH:
        yield {f"{_TEXT_TOWER}.{key}": plain for key, plain in FULLY_TRAINED.items()}
    train = {key.removeprefix("train."): value for key, value in current.items()}
    unused = unused_options(str(given.get("model.objective")), train)
    yield {f"train.{key}": default for key, default in unused.items()}
