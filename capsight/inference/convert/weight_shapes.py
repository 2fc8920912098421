"""Reads what a model is from the names and shapes of its weights."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torchvision

from capsight.config.sections.towers import BackboneConfig
from capsight.errors import CapsightError
from capsight.inference.convert.original_names import WORDS
from capsight.models.backbones.base import State
from capsight.models.backbones.catalog import build_backbone
from capsight.models.backbones.timm_models import TIMM_PREFIX
from capsight.models.backbones.torchvision_models import torchvision_names
from capsight.utils.files import read_json
from capsight.utils.terminal import Report

_ORIGINAL_HEAD_WIDTH = 64
_LAYER = re.compile(r"textual\.transformer\.layers\.(\d+)\.")


def name_in_hub_folder(checkpoint: Path) -> str | None:
    """timm publishes a config.json beside its weights."""
    path = checkpoint.with_name("config.json")
    config = read_json(path) if path.is_file() else None
    if not isinstance(config, dict) or not {"architecture", "pretrained_cfg"} <= config.keys():
        return None
    tag = config["pretrained_cfg"].get("tag")
    return f"{TIMM_PREFIX}{config['architecture']}" + (f".{tag}" if tag else "")


def recognize_backbone(state: State, source: Path) -> str:
    """The closest torchvision CNN. Loading then lists whatever does not fit it."""
    if not state:
        return "blind"
    found = _shapes(state)
    best, best_overlap = "", 0.5
    for name, shapes in _candidates(state):
        overlap = len(found & shapes) / len(found | shapes)
        if overlap == 1:
            return name
        if overlap > best_overlap:
            best, best_overlap = name, overlap
    if not best:
        raise CapsightError(
            f"{source}: these weights ({next(iter(state))}, ...) are not those of a torchvision "
            "CNN. For a timm model, add --set model.backbone.name=timm/NAME."
        )
    return best


def _shapes(state: State) -> set[tuple[str, torch.Size]]:
    return {(name, t.shape) for name, t in state.items() if "num_batches_tracked" not in name}


def _candidates(state: State) -> Iterator[tuple[str, set[tuple[str, torch.Size]]]]:
    size = sum(tensor.numel() for tensor in state.values())

    def distance(name: str) -> int:
        return abs(torchvision.models.get_model_weights(name).DEFAULT.meta["num_params"] - size)

    names = sorted(torchvision_names(), key=distance)
    # RegNets compute their widths with tensors, so they must be built for real: try only a few.
    is_regnet = any(name.startswith("trunk_output.") for name in state)
    names = [name for name in names if name.startswith("regnet") == is_regnet]
    for name in names[:4] if is_regnet else names:
        with torch.random.fork_rng([]) if is_regnet else torch.device("meta"):
            backbone = build_backbone(BackboneConfig(name=name), 224)
        yield name, _shapes(backbone.state_dict())


def recognize_head(state: State, given: dict[str, Any], report: Report) -> dict[str, Any]:
    """The settings that the shapes reveal. What they cannot reveal is noted, unless it is given."""

    def size(name: str, axis: int) -> int | None:
        return state[name].shape[axis] if name in state and state[name].ndim > axis else None

    def assume(key: str, value: Any, reason: str) -> Any:
        if key not in given:
            report(f"Assuming {key}={value}: {reason}. If not, give --config or --set.")
        return value

    layers = {int(match[1]) for name in state if (match := _LAYER.match(name))}
    if not layers and WORDS not in state:
        reason = "multilabel_classification has the same keys"
        return {"model.objective": assume("model.objective", "token_classification", reason)}
    both_ways = any(name.startswith("backward_textual.") for name in state)
    objective = (
        "bicaptioning"
        if both_ways
        else assume("model.objective", "captioning", "masked_lm has the same keys")
    )
    width = size(WORDS, 1) or size("textual.visual_projection.weight", 0)
    heads = width and max(1, width // _ORIGINAL_HEAD_WIDTH)
    settings = {
        "model.objective": objective,
        "model.head.layers": max(layers, default=0) + 1,
        "model.head.width": width,
        "model.head.heads": assume("model.head.heads", heads, "the original uses width / 64"),
        "model.head.feedforward": size("textual.transformer.layers.0.linear1.weight", 0),
        "model.head.norm": "pre" if "textual.transformer.norm.weight" in state else "post",
        "tokenize.max_length": size("textual.embedding.positions.weight", 0),
    }
    return {key: value for key, value in settings.items() if value}
