"""`capsight predict` on COCO's JPEGs, against the same network on tensors that are ready."""

import os
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from capsight.api.session import Session
from capsight.config.loading import config_from_presets
from capsight.inference.bundle import Bundle
from capsight.models.hardware import choose_hardware

_BATCH_SIZE, _ROUNDS = 32, 5
_BATCHES = {"resnet50": 5, "resnet18": 10}


def measure(data: Path, scratch: Path) -> dict[str, Any]:
    files, found = sorted((data / "coco").rglob("*.jpg")), {}
    for name, batches in _BATCHES.items():
        (images := scratch / f"{name}-images").mkdir()
        for number in range(count := batches * _BATCH_SIZE):
            # Bytes after its end make each file another image to the feature cache.
            content = files[number % len(files)].read_bytes() + str(number).encode()
            (images / f"{number}.jpg").write_bytes(content)
        config = config_from_presets(
            [], {"model.objective": "classification", "model.backbone.name": name}
        )
        (bundle := Bundle.untrained(config, None, ["a", "b"])).save(model := scratch / name)
        _bare(bundle, 2)
        rates = []
        for turn in range(_ROUNDS):
            bare, seconds = _bare(bundle, batches), []
            # The second call finds nothing to do, and so gives the cost of loading the model.
            os.environ["CAPSIGHT_CACHE"] = str(scratch / f"cache-{name}-{turn}")
            for _ in range(2):
                started = time.perf_counter()
                Session.here().predict(model, images, scratch / f"{name}-{turn}")
                seconds.append(time.perf_counter() - started)
            rates.append((count / bare, count / (seconds[0] - seconds[1])))
        found[name] = {
            "bare images/s": statistics.median(bare for bare, _ in rates),
            "predict images/s": statistics.median(ours for _, ours in rates),
            "seconds to start": seconds[1],
            "ratios": sorted(ours / bare for bare, ours in rates),
        }
    return found


@torch.no_grad()
def _bare(bundle: Bundle, batches: int) -> float:
    view, device = bundle.preprocessing, choose_hardware().device
    pixels = torch.randint(256, (_BATCH_SIZE, view.size, view.size, 3), dtype=torch.uint8)
    network, images = bundle.network.place(device).eval(), view.normalize(pixels, device)
    started = time.perf_counter()
    for _ in range(batches):
        network.features(images).pooled.cpu()
    return time.perf_counter() - started
