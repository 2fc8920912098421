"""Generates captioned scenes in COCO format, and labelled shapes to probe with."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from capsight.config.schema import ScenesConfig
from capsight.data.samples import stable_fraction
from capsight.utils.files import write_json

SHAPES = ("circle", "square", "triangle", "cross", "ring")
# All light, on a dark ground: an outline looks alike in every colour, so shapes are learned fast.
COLOURS = {
    "red": (255, 105, 105),
    "green": (115, 235, 125),
    "blue": (115, 165, 255),
    "yellow": (250, 235, 110),
    "purple": (205, 125, 255),
    "white": (235, 235, 235),
}
_RADII = {"small": 0.15, "large": 0.235}
_OPPOSITES = {"left of": "right of", "above": "below"}
_HELD_OUT_SHARE = 0.1
_ALONE_ONE_IN = 4
_SUPERSAMPLING = 4
_ARM, _HOLE = 0.28, 0.6
_CIRCLE = [(math.cos(i * math.pi / 16), math.sin(i * math.pi / 16)) for i in range(33)]
_OUTLINES = {
    "circle": _CIRCLE,
    "square": [(-1.0, -1.0), (1.0, -1.0), (1.0, 1.0), (-1.0, 1.0)],
    "triangle": [(0.0, -1.0), (1.0, 1.0), (-1.0, 1.0)],
    "ring": [*_CIRCLE, *((_HOLE * x, _HOLE * y) for x, y in reversed(_CIRCLE))],
    "cross": [
        corner
        for x, y in ((1, 0), (0, 1), (-1, 0), (0, -1))
        for corner in (
            (x + _ARM * y, y - _ARM * x),
            (x - _ARM * y, y + _ARM * x),
            (_ARM * (x - y), _ARM * (y + x)),
        )
    ],
}


@dataclass(frozen=True)
class _Thing:
    size: str
    colour: str
    shape: str

    def __str__(self) -> str:
        return f"a {self.size} {self.colour} {self.shape}"


_Placed = tuple[_Thing, float, float]
_Scene = tuple[list[_Placed], list[str]]


def generate_scenes(config: ScenesConfig, folder: Path) -> None:
    """Write `captioned/` and `labelled/` under the folder."""
    streams = np.random.default_rng(config.seed).spawn(4)
    _write_captioned(
        folder / "captioned", "train", config.train_images, config.resolution, streams[0]
    )
    _write_captioned(folder / "captioned", "val", config.val_images, config.resolution, streams[1])
    _write_labelled(
        folder / "labelled" / "train", config.probe_images, config.resolution, streams[2]
    )
    _write_labelled(
        folder / "labelled" / "test", config.probe_images, config.resolution, streams[3]
    )


def _write_captioned(
    folder: Path, split: str, count: int, size: int, random: np.random.Generator
) -> None:
    (folder / split).mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    instances: list[dict[str, Any]] = []
    for _ in range(count):
        alone = split == "train" and len(images) % _ALONE_ONE_IN == 0
        things, captions = _single(random) if alone else _pair(random, held_out=split == "val")
        image_id, name = len(images), f"{len(images):06}.png"
        _draw(things, size, random).save(folder / split / name)
        images.append({"id": image_id, "file_name": name, "width": size, "height": size})
        for thing, _, _ in things:
            category = SHAPES.index(thing.shape) + 1
            instances.append({"id": len(instances), "image_id": image_id, "category_id": category})
        for caption in captions:
            annotations.append({"id": len(annotations), "image_id": image_id, "caption": caption})
    dataset = {"info": {"description": "generated"}, "images": images, "annotations": annotations}
    write_json(folder / "annotations" / f"captions_{split}.json", dataset)
    categories = [{"id": number, "name": shape} for number, shape in enumerate(SHAPES, start=1)]
    dataset |= {"annotations": instances, "categories": categories}
    write_json(folder / "annotations" / f"instances_{split}.json", dataset)


def _write_labelled(folder: Path, count: int, size: int, random: np.random.Generator) -> None:
    for number in range(count):
        shape = SHAPES[number % len(SHAPES)]
        things, _ = _single(random, shape)
        (folder / shape).mkdir(parents=True, exist_ok=True)
        _draw(things, size, random).save(folder / shape / f"{number:06}.png")


def _single(random: np.random.Generator, shape: str | None = None) -> _Scene:
    thing = _random_thing(random, shape)
    x, y = random.uniform(_RADII[thing.size], 1 - _RADII[thing.size], size=2)
    return [(thing, x, y)], [str(thing)]


def _pair(random: np.random.Generator, held_out: bool) -> _Scene:
    while True:
        first, second = _random_thing(random), _random_thing(random)
        # By the unordered pair, so that not even a flip shows a validation scene in training.
        pair = " ".join(sorted([str(first), str(second)]))
        if (stable_fraction(pair) < _HELD_OUT_SHARE) == held_out:
            break
    relation = str(random.choice(list(_OPPOSITES)))
    captions = [f"{first} {relation} {second}", f"{second} {_OPPOSITES[relation]} {first}"]
    return _arrange(first, second, relation, random), captions


def _random_thing(random: np.random.Generator, shape: str | None = None) -> _Thing:
    size, colour, any_shape = (str(random.choice(list(c))) for c in (_RADII, COLOURS, SHAPES))
    return _Thing(size, colour, shape or any_shape)


def _arrange(
    first: _Thing, second: _Thing, relation: str, random: np.random.Generator
) -> list[_Placed]:
    """Each thing in its own half, roughly in line, so that only one relation is true."""
    line = random.uniform(0.3, 0.7)
    placed = []
    for thing, half_start in ((first, 0.0), (second, 0.5)):
        radius = _RADII[thing.size]
        along = half_start + random.uniform(radius + 0.01, 0.49 - radius)
        across = line + random.uniform(-0.07, 0.07)
        placed.append((thing, along, across) if relation == "left of" else (thing, across, along))
    return placed


def _draw(things: list[_Placed], size: int, random: np.random.Generator) -> Image.Image:
    side = size * _SUPERSAMPLING
    canvas = Image.new("RGB", (side, side), tuple(random.integers(10, 35, size=3).tolist()))
    for thing, x, y in things:
        radius = _RADII[thing.size] * random.uniform(0.93, 1)
        corners = [
            ((x + radius * u) * side, (y + radius * v) * side) for u, v in _OUTLINES[thing.shape]
        ]
        colour = (COLOURS[thing.colour] + random.integers(-8, 9, size=3)).clip(0, 255)
        ImageDraw.Draw(canvas).polygon(corners, fill=tuple(colour.tolist()))
    return canvas.reduce(_SUPERSAMPLING)
