"""Trains a part of a tower: its last blocks, or LoRA on them."""

import re
from functools import cache
from itertools import dropwhile
from typing import Any

from torch import Tensor, nn

from capsight.config.sections.towers import TowerConfig
from capsight.errors import CapsightError

_BLOCK = re.compile(r"Block|Layer$|Bottleneck|Residual|MBConv")
"""The words for a block in a class's name, which alone tell blocks from numbered stages."""
LORA = ".lora_"
"""The marker in the names that peft gives its weights."""


def blocks_of(tower: nn.Module) -> list[str]:
    """The blocks' names, in order. In a plain stack, as VGG's, each layer with weights counts."""
    numbered = {
        name: module
        for name, module in tower.named_modules()
        if name.rpartition(".")[2].isdigit() and any(p.ndim > 1 for p in module.parameters())
    }
    found: list[str] = []
    for name in [
        n for n, module in numbered.items() if _BLOCK.search(type(module).__name__)
    ] or numbered:
        if not (found and name.startswith(f"{found[-1]}.")):
            found.append(name)
    return found


def adapt(tower: nn.Module, config: TowerConfig) -> None:
    """Call it once the weights are loaded: LoRA changes their names."""
    if not config.is_partly_trained:
        return
    if not (blocks := blocks_of(tower)[-(config.trained_blocks or 0) :]):
        raise CapsightError(f"{config.name} has no blocks. Unset trained_blocks and lora_rank.")
    tower.requires_grad_(False)
    if config.lora_rank:
        _add_lora(tower, tuple(f"{block}." for block in blocks), config.lora_rank)
        return
    # What follows the blocks, such as a last norm or an attention pool, is trained with them.
    named = tower.named_parameters()
    for name, parameter in dropwhile(lambda entry: not entry[0].startswith(f"{blocks[0]}."), named):
        parameter.requires_grad_("embeddings." not in name)


def _add_lora(tower: nn.Module, blocks: tuple[str, ...], rank: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    targets = [
        name
        for name, layer in tower.named_modules()
        if f"{name}.".startswith(blocks)
        and (type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1))
    ]
    if not targets:
        raise CapsightError("This tower's blocks have no plain layer for LoRA. Unset lora_rank.")
    pattern = "|".join(map(re.escape, targets))
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern), tower)
    for layer in map(tower.get_submodule, targets):
        kind: Any = type(layer)
        layer.__class__ = _with_adapted_weight(kind)


@cache
def _with_adapted_weight(kind: type) -> type:
    """A LoRA layer whose `weight` includes the adapter.

    Some blocks, such as timm's EVA-02, BEiT and SwinV2, read `qkv.weight` and never call `qkv`.
    """

    def weight(layer: Any) -> Tensor:
        return layer.get_base_layer().weight + layer.get_delta_weight("default")

    return type(kind.__name__, (kind,), {"weight": property(weight)})


def has_lora(network: nn.Module) -> bool:
    return any(LORA in name for name, _ in network.named_parameters())


def merge_lora(network: nn.Module) -> None:
    """Merges LoRA into the weights, which restores the publisher's layers and names."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(network.named_modules()):
        vars(layer).pop("peft_config", None)
        if isinstance(layer, LoraLayer):
            layer.merge()
            network.set_submodule(name, layer.get_base_layer())


def keep_frozen_statistics(tower: nn.Module) -> None:
    """Batch norm in a frozen part would else keep drifting."""
    for layer in tower.modules():
        if hasattr(layer, "running_mean") and not any(p.requires_grad for p in layer.parameters()):
            layer.eval()
