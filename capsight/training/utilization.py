"""Model FLOPs utilisation (MFU): the share of a device's peak that the model's own maths takes."""

from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from capsight.models.hardware import Hardware
from capsight.models.network import Network
from capsight.training.execution import buffers_kept

# NVIDIA's figures without sparsity: half precision, TF32 and fp32. The first name that fits counts.
_PEAK_TFLOPS = {
    "H100 PCIe": (756.0, 378.0, 51.0),
    "H100 NVL": (835.0, 417.0, 60.0),
    "H200 NVL": (835.0, 417.0, 60.0),
    "H100": (989.0, 495.0, 67.0),
    "H200": (989.0, 495.0, 67.0),
    "A100": (312.0, 156.0, 19.5),
    "L40S": (362.0, 183.0, 91.6),
    "T4": (65.0, 8.1, 8.1),
}


def peak_tflops(hardware: Hardware) -> float | None:
    name = (
        f"{torch.cuda.get_device_name(hardware.device)} " if hardware.device.type == "cuda" else ""
    )
    peaks = next(
        (peak for key, peak in _PEAK_TFLOPS.items() if f"{key} " in name.replace("-", " ")), None
    )
    return peaks and peaks[{"tf32": 1, "fp32": 2}.get(hardware.precision, 0)]


def training_flops(network: nn.Module, inputs: Any, targets: Any, hardware: Hardware) -> float:
    """The FLOPs of one micro-batch, without activation checkpointing's second pass.

    They are its forward pass, and twice that again for all but a frozen backbone.
    """
    from torch.utils.flop_counter import FlopCounterMode  # Slow to import.

    if not isinstance(network, Network):
        return 0.0
    # The counter does not know every fused attention kernel.
    with torch.no_grad(), buffers_kept(network), hardware.autocast(), sdpa_kernel(SDPBackend.MATH):
        with FlopCounterMode(display=False) as backbone:
            features = network.features(inputs)
        with FlopCounterMode(display=False) as heads:
            network.loss_sums(features, targets)
    passes = 1 if network.architecture.model.backbone.frozen else 3
    return passes * backbone.get_total_flops() + 3 * heads.get_total_flops()
