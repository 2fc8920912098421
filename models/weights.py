"""Strict loading and saving of weights, with tied tensors stored once."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from capsight.errors import CapsightError


def distinct_weights(module: nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied tensor under its first name only."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first_names.values())


def changing_weights(module: nn.Module) -> dict[str, Tensor]:
    """The weights without the frozen parameters."""
    frozen = {name for name, weight in module.named_parameters() if not weight.requires_grad}
    return {name: weight for name, weight in distinct_weights(module).items() if name not in frozen}


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def check_fit(
    expected: Mapping[str, Tensor], weights: Mapping[str, Tensor], source: str | Path
) -> None:
    faults = {
        "missing": [name for name in expected if name not in weights],
        "extra": [name for name in weights if name not in expected],
        "misshapen": [
            f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
    }
    listed = [f"  {fault}: {name}" for fault, names in faults.items() for name in names]
    if listed:
        heading = f"{source}: the weights do not fit the model. Check that its config is theirs."
        raise CapsightError("\n".join([heading, *listed]))


def load_strictly(module: nn.Module, weights: Mapping[str, Tensor], source: str | Path) -> None:
    copy_strictly(distinct_weights(module), weights, source)


def copy_strictly(
    expected: Mapping[str, Tensor], weights: Mapping[str, Tensor], source: str | Path
) -> None:
    check_fit(expected, weights, source)
    for name, tensor in expected.items():
        tensor.copy_(weights[name])


def on_host(tensors: Mapping[str, Tensor], copy: bool) -> dict[str, Tensor]:
    """The tensors on the CPU. Without `copy`, those already there go on changing with the model."""
    return {name: tensor.detach().to("cpu", copy=copy) for name, tensor in tensors.items()}


def write_safetensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:
        if not (code := re.search(r"os error (\d+)", str(error))):
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise CapsightError(f"{path}: unreadable weights ({error}). Fetch them again.") from error
