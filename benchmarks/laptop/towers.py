"""`predict` on COCO's JPEGs, against the usual ways to embed a folder with the same tower."""

import os
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from capsight.api.session import Session
from capsight.inference.frozen.openvino_graph import OpenVinoGraph
from capsight.inference.frozen.precisions import VARIABLE, cpu_kind
from speed.racing import race, ratio

NAME = "google/siglip2-base-patch16-224"
_IMAGES, _BATCH, _ROUNDS = 16, 16, 3
_MORE_FOR_PREDICT = 6
"""A call of `predict` also opens the model, so it gets a folder of a likelier size."""
_OPERATIONS = 12 * (2 * 196 * 12 * 768**2 + 4 * 196**2 * 768)
"""Of the tower's twelve blocks, for one image."""


def plain_transformers(files: list[Path]) -> Callable[[], int]:
    from transformers import AutoImageProcessor, AutoModel

    model, processor = (kind.from_pretrained(NAME) for kind in (AutoModel, AutoImageProcessor))

    @torch.no_grad()
    def work() -> int:
        for start in range(0, len(files), _BATCH):
            images = [Image.open(file).convert("RGB") for file in files[start : start + _BATCH]]
            model.get_image_features(**processor(images, return_tensors="pt"))
        return len(files)

    return work


def _open_clip(files: list[Path]) -> Callable[[], int]:
    """The same architecture, with random weights."""
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms("ViT-B-16-SigLIP")

    @torch.no_grad()
    def work() -> int:
        model.eval().encode_image(torch.stack([transform(Image.open(file)) for file in files]))
        return len(files)

    return work


def _predict(files: list[Path], scratch: Path, precision: str) -> Callable[[], int]:
    os.environ[VARIABLE] = precision

    def work() -> int:
        (folder := scratch / uuid.uuid4().hex).mkdir()
        # Bytes after its end make each file another image to the feature cache.
        for number, file in enumerate(files * _MORE_FOR_PREDICT):
            (folder / f"{number}.jpg").write_bytes(file.read_bytes() + uuid.uuid4().bytes)
        return Session(None).predict(f"hf:{NAME}", folder, folder.with_suffix(".rows")).predicted

    return work


def _int8_peak() -> float:
    """Operations a second of one large matrix product, by the same kernels."""
    tokens = torch.randn(1, 2048, 4096)
    graph = OpenVinoGraph.converted(torch.nn.Linear(4096, 4096), tokens, "int8")
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        graph(tokens)
        seconds.append(time.perf_counter() - started)
    return 2 * 2048 * 4096**2 / min(seconds)


def measure(data: Path, scratch: Path) -> dict[str, Any]:
    files = sorted((data / "coco").rglob("*.jpg"))[:_IMAGES]
    sides = {
        "transformers": partial(plain_transformers, files),
        "open_clip": partial(_open_clip, files),
        **{f"predict, {p}": partial(_predict, files, scratch, p) for p in ("auto", "bf16")},
    }
    rates, peak = race(sides, _ROUNDS), _int8_peak()
    return {
        "instructions": cpu_kind(),
        "images/s": {name: rate["median"] for name, rate in rates.items()},
        "over transformers": {name: ratio(rates[name], rates["transformers"]) for name in rates},
        "int8 peak, GOP/s": peak / 1e9,
        "share of it": rates["predict, auto"]["median"] * _OPERATIONS / peak,
    }
