"""Writes a bundle for torchvision or timm, Detectron2, or the original VirTex."""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from capsight.config.documents import dump_yaml
from capsight.config.loading import config_from_presets
from capsight.config.original import to_original_document
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.convert.original_names import to_original
from capsight.models.backbones.base import State
from capsight.plugins import OBJECTIVES
from capsight.utils.files import write_atomically

Files = dict[Path, bytes]
_RESNET_PART = r"(conv\d|bn\d|downsample\.[01])\.\w+"
_RESNET_KEY = re.compile(rf"(layer[1-4]\.\d+\.)?{_RESNET_PART}")


def export(bundle: Bundle, format_name: str, path: Path) -> list[Path]:

    writer = {"torchvision": _library, "detectron2": _detectron2, "virtex": _virtex}
    files = writer[format_name](bundle, path)
    for file, content in files.items():
        write_atomically(file, content)
    return list(files)


def _backbone_name(bundle: Bundle) -> str:
    return bundle.network.architecture.model.backbone.name


def _refuse(bundle: Bundle, consumer: str) -> CapsightError:
    return CapsightError(f"{consumer} cannot build {_backbone_name(bundle)}. Use --format onnx.")


def _backbone_state(bundle: Bundle) -> State:
    state = bundle.network.backbone.library_state()
    # In place, to keep the modules' versions, which ride on this very dict.
    state.update({name: tensor.contiguous() for name, tensor in state.items()})
    return state


def _saved(content: Any) -> bytes:
    file = io.BytesIO()
    torch.save(content, file)
    return file.getvalue()


def _library(bundle: Bundle, path: Path) -> Files:
    if not bundle.network.backbone.library:
        raise _refuse(bundle, "torchvision")
    return {path: _saved(_backbone_state(bundle))}


def detectron2_name(name: str) -> str:
    name = re.sub(r"\bbn(\d)\.", r"conv\1.norm.", name)
    name = name.replace("downsample.0.", "shortcut.").replace("downsample.1.", "shortcut.norm.")
    stage = re.match(r"layer(\d)", name)
    return f"res{int(stage[1]) + 1}{name[stage.end() :]}" if stage else f"stem.{name}"


def _detectron2(bundle: Bundle, path: Path) -> Files:
    state = _backbone_state(bundle)
    if not bundle.network.backbone.library or not all(map(_RESNET_KEY.fullmatch, state)):
        raise _refuse(bundle, "Detectron2")
    renamed = {detectron2_name(name): tensor for name, tensor in state.items()}
    header = {"__author__": "capsight", "matching_heuristics": True}
    # Detectron2 picks its reader by the extension.
    if path.suffix == ".pkl":
        return {path: pickle.dumps({"model": {k: v.numpy() for k, v in renamed.items()}, **header})}
    return {path: _saved({"model": renamed, **header})}


def _virtex(bundle: Bundle, path: Path) -> Files:
    """Writes the original's three files: the checkpoint, the config and the tokenizer."""
    network, objective = bundle.network, bundle.network.architecture.model.objective
    if network.backbone.library != "torchvision" or not hasattr(network.backbone, "layer4"):
        raise _refuse(bundle, "The original VirTex")
    has_grid = network.architecture.model.head.grid
    if (
        not (network.has_head and network.objective.original_head)
        or has_grid
        or OBJECTIVES.package_of(objective)
    ):
        raise CapsightError(
            "This model is a backbone alone, or has a head that the original lacks. "
            "Use --format torchvision."
        )
    architecture = network.architecture
    settings = {
        "model": architecture.model.model_dump(mode="json"),
        "model.backbone": {"pretrained": False, "trained_blocks": None, "lora_rank": None},
        "tokenize.max_length": architecture.max_length,
        "images.resolution": architecture.image_size,
    }
    document = to_original_document(config_from_presets([], settings), network.feature_size)
    document["DATA"]["VOCAB_SIZE"] = architecture.vocabulary_size
    document["DATA"]["IMAGE_TRANSFORM_VAL"] = list(bundle.preprocessing.transforms)
    files = {path: _saved({"model": to_original(network)})}
    if bundle.tokenizer:
        tokenizer = path.with_name(f"{path.name}.tokenizer.model")
        document["DATA"]["TOKENIZER_MODEL"] = str(tokenizer)
        files[tokenizer] = bundle.tokenizer.files()["tokenizer.model"]
    return files | {path.with_name(f"{path.name}.yaml"): dump_yaml(document).encode()}
