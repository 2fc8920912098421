"""What this processor and this torch can do. Where torch does not say, the plain path is taken."""

from functools import cache
from typing import Any, Literal

import torch


def cpu_precision() -> Literal["bf16", "fp32"]:
    """Emulated bf16 is slower than fp32."""
    return "bf16" if getattr(torch.cpu, "_is_avx512_bf16_supported", bool)() else "fp32"


@cache
def mkl_lags() -> bool:
    """Whether MKL is slow here: on AMD with AVX-512, it has under half of oneDNN's speed.

    By make and not by timing, since a resumed run must round as the first attempt did.
    """
    name = getattr(torch.cpu, "get_capabilities", dict[str, Any])().get("cpu_name", "")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in name
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )
