"""What making a workspace learns from its data."""

import math
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from capsight.config.schema import Config
from capsight.config.sections.data import DataConfig, is_url
from capsight.data.images import open_reduced
from capsight.data.io.locations import image_bytes
from capsight.data.prepare.source_paths import hashable
from capsight.data.prepare.splits import first_captions, with_expected_splits
from capsight.data.readers import open_source
from capsight.data.samples import Sample, Source
from capsight.data.text.tokenizer import largest_tokenizer
from capsight.errors import CapsightError
from capsight.pipeline.checks import check_apart
from capsight.plugins import READERS
from capsight.utils.files import absolute

_IMAGES_MEASURED, _SMALLEST_STORED, _WORTH_SHRINKING = 16, 128, 1.5
_LONGEST_CAPTION = 256
"""The limit in tokens. Attention over more would cost memory that nobody asked to spend."""


def as_parameter(path: Path, root: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def read_data(config: DataConfig, root: Path) -> tuple[Source, dict[str, Any]]:
    """The source, and the values of params.yaml that place it."""
    given = {"path": config.path, "images": config.images}
    local = {
        key: str(absolute(place)) for key, place in given.items() if place and not is_url(place)
    }
    config = config.model_copy(update=local)
    if "path" in local:
        check_apart(root, "--data", Path(config.path))
    source = open_source(config.path, config)
    path, config = hashable(config.path, config, source)
    places: dict[str, Any] = {"data.files": config.files}
    if source.format in READERS.installed:
        places["data.format"] = source.format  # So that its settings are written out.
    for key, place in {"path": path, "images": config.images}.items():
        if place and not is_url(place):
            check_apart(root, f"The data's {key.replace('path', 'folder')}", absolute(place))
            place = as_parameter(absolute(place), root)
        places[f"data.{key}"] = place
    return with_expected_splits(source, config), places


def fitting_text_settings(source: Source, config: Config) -> dict[str, int]:
    """The vocabulary's size and the captions' length, as values of params.yaml.

    Each is the preset's, unless the captions cannot fill the vocabulary or need more room.
    """
    captions, are_all = first_captions(source)
    if not captions:
        return {}
    tokenizer = largest_tokenizer(captions, config.vocabulary)
    # Characters that are still to come need room too.
    pieces = len(tokenizer) * (
        2 if len(tokenizer) > config.vocabulary.pieces and not are_all else 1
    )
    longest = max(len(tokenizer.encode(text, _LONGEST_CAPTION)) for text in set(captions))
    # The run's own tokenizer may see other captions, and split some words further.
    length = min(math.ceil(1.1 * longest), _LONGEST_CAPTION)
    fits = longest <= config.tokenize.max_length
    return {"vocabulary.pieces": pieces} | ({} if fits else {"tokenize.max_length": length})


def without_flips(config: Config) -> dict[str, list[str]]:
    """A mirror image makes "left", "links" and any lettering untrue."""
    transforms = config.images.train_transforms
    return {"images.train_transforms": [name for name in transforms if name != "horizontal_flip"]}


def fitting_image_size(source: Source, config: Config) -> int | None:
    """A value for `data.shrink_to`, if large images would be decoded again in every epoch."""
    if config.model.backbone.frozen or source.kind == "objects":
        return None
    # No crop is enlarged: at the usual 256 for 224, a model loses accuracy.
    images = config.images
    share = images.min_crop_area if "random_resized_crop" in images.train_transforms else 1
    needed = math.ceil(images.resolution / math.sqrt(share))
    wanted = max(_SMALLEST_STORED, needed, images.resize_to or 0)
    sides = []
    for record in islice(source.records(), _IMAGES_MEASURED):
        if isinstance(record, Sample) and not getattr(record.image, "fs", None):
            with suppress(CapsightError):  # `prepare` lists those that cannot be read.
                content = image_bytes(record.image)
                sides.append(min(open_reduced(content, 1)[1]))
    return wanted if sides and median(sides) >= _WORTH_SHRINKING * wanted else None
