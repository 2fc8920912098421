"""What int8 costs and gains: for ResNet-18, and for SigLIP's retrieval on Flickr8k photographs."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from capsight.api.session import Session
from capsight.config.loading import config_from_presets
from capsight.data.images import open_image
from capsight.data.text.tokenizer import train_tokenizer
from capsight.data.transforms.preprocessing import stack_pixels
from capsight.inference.bundle import Bundle
from capsight.training.initial_weights import starting_bundle
from commands import imported_resnet18

_PAIRS = 200


def measure(data: Path, scratch: Path) -> dict[str, Any]:
    config = config_from_presets(["search"], {"images.resolution": 224})
    lines = (data / "flickr8k/Flickr8k.token.txt").read_text().splitlines()
    bundle = starting_bundle(config, train_tokenizer(lines, config.vocabulary))
    bundle.save(scratch / "siglip")
    found: dict[str, Any] = {}
    for model in (imported_resnet18(scratch / "resnet18"), scratch / "siglip"):
        found[model.name] = (
            Session.here().export(model, "onnx", f"{model}.onnx", int8=data / "coco").int8
        )
    for ending in ("onnx", "int8.onnx"):
        found["siglip"][f"recall at 1, {ending}"] = _recalls(
            bundle, data / "flickr8k", scratch, ending
        )
    return found


def _recalls(bundle: Bundle, flickr: Path, scratch: Path, ending: str) -> dict[str, float]:
    captions = dict(
        line.split("\t") for line in (flickr / "Flickr8k.token.txt").read_text().splitlines()
    )
    names, view = (
        (flickr / "Flickr_8k.devImages.txt").read_text().split()[:_PAIRS],
        bundle.preprocessing,
    )
    image, text = (
        onnxruntime.InferenceSession(scratch / f"siglip.{item}{ending}") for item in ("", "text.")
    )
    images, texts = [], []
    for batch in np.array_split(names, _PAIRS // 8):
        pixels = stack_pixels([view.resize(open_image(flickr / "images" / item)) for item in batch])
        images += image.run(
            ["image_embedding"],
            {"images": view.normalize(pixels, torch.device("cpu")).contiguous().numpy()},
        )
        tokens = bundle.family.text_graph().inputs([captions[f"{item}#0"] for item in batch])
        texts += text.run(None, {key: value.numpy() for key, value in tokens.items()})
    scores = np.vstack(images) @ np.vstack(texts).T
    return {
        way: float((scores.argmax(axis) == np.arange(_PAIRS)).mean())
        for axis, way in enumerate(("text to image", "image to text"))
    }
