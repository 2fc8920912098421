"""The precisions that a device can run a frozen tower in, fastest first."""

import os
from functools import cache

import torch

from capsight.errors import CapsightError, printable

VARIABLE = "CAPSIGHT_TOWER_PRECISION"
EXACT = "fp32"
_CHOICES = ("auto", "int8", "bf16", "fp16", EXACT)
_WORTH_CONVERTING = 10_000_000
"""A tower with fewer weights is done before a conversion would be."""
# Each of oneDNN's instruction sets, the least capable first, with the flag that shows it.
_INSTRUCTION_SETS = {
    "AVX2": "avx2",
    "AVX2_VNNI": "avx_vnni",
    "AVX512_CORE": "avx512_bw",
    "AVX512_CORE_VNNI": "avx512_vnni",
    "AVX512_CORE_BF16": "avx512_bf16",
    "AVX512_CORE_AMX": "amx_int8",
}


@cache
def cpu_kind() -> str:
    """The best instruction set that oneDNN will use here. Empty without AVX2, as on Arm."""
    flags, found = torch.cpu.get_capabilities(), ""
    for name, flag in _INSTRUCTION_SETS.items():
        found = name if flags.get(flag) else found
        if name == os.environ.get("ONEDNN_MAX_CPU_ISA"):
            break
    return found


def has_vnni() -> bool:
    return cpu_kind() not in ("", "AVX2", "AVX512_CORE")


def has_bf16() -> bool:
    return cpu_kind() in ("AVX512_CORE_BF16", "AVX512_CORE_AMX")


def device_kind(device: torch.device) -> str:
    """Devices of one kind round alike."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_kind()


def low_precisions(device: torch.device, weights: int) -> list[str]:
    """The precisions to try before fp32, for a tower with so many weights."""
    if (wanted := os.environ.get(VARIABLE, "").strip().lower() or "auto") not in _CHOICES:
        raise CapsightError(
            f"{VARIABLE} cannot be {printable(wanted)}. Choose from: {', '.join(_CHOICES)}."
        )
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        offered = ["fp16"] * (capability >= (7, 0)) + ["bf16"] * (capability >= (8, 0))
    else:
        offered = ["int8"] * bool(cpu_kind()) + ["bf16"] * has_bf16()
    if wanted == "auto":
        return offered if weights >= _WORTH_CONVERTING else []
    return [precision for precision in offered if precision == wanted]
