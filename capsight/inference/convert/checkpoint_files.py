"""Reads a checkpoint of any usual wrapping, and never unpickles arbitrary objects."""

import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capsight.errors import CapsightError
from capsight.models.backbones.base import State
from capsight.models.weights import read_safetensors

_WRAPPERS = ("model", "state_dict")
_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")


def read_checkpoint(path: Path) -> State:
    if not path.is_file():
        raise CapsightError(f"{path} is not a file. Give a .pth, .pt, .bin or .safetensors file.")
    content: Any = read_safetensors(path) if _is_safetensors(path) else _read_pickled(path)
    if isinstance(content, Mapping):
        content = next(
            (content[k] for k in _WRAPPERS if isinstance(content.get(k), Mapping)), content
        )
    if not isinstance(content, Mapping) or not content:
        raise CapsightError(f"{path}: it holds no state dict. Save `model.state_dict()`.")
    if others := [
        str(k) for k, v in content.items() if not isinstance(v, Tensor) or not isinstance(k, str)
    ]:
        raise CapsightError(
            f"{path}: {', '.join(others[:5])} should be named tensors. Save the state dict bare, "
            f"or under one of the keys {' and '.join(_WRAPPERS)}."
        )
    state = {_PREFIXES.sub("", name): tensor for name, tensor in content.items()}
    if len(state) != len(content):
        raise CapsightError(f"{path}: it holds keys both with and without `module.`. Keep one set.")
    return state


def _is_safetensors(path: Path) -> bool:
    """Recognises the format by content: in a hub's cache, files have no extension."""
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'


def _read_pickled(path: Path) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed:
            raise CapsightError(
                f"{path}: refused, because loading it would unpickle {needed[1]}, which can run "
                "any code. If you trust it, load it yourself and save only its state dict."
            ) from error
        raise CapsightError(
            f"{path}: not a whole PyTorch or safetensors checkpoint. Fetch it again."
        ) from error
