"""Recognises a captioned dataset and reads it into training and validation samples."""

from pathlib import Path

from capsight.config.schema import DataConfig
from capsight.data.readers import coco, flickr
from capsight.data.readers.coco_labels import add_labels
from capsight.data.samples import Source, stable_fraction
from capsight.errors import CapsightError

_FORMATS = {
    "coco": (coco.caption_files, coco.read, "COCO captions (annotations/captions*.json)"),
    "flickr": (flickr.token_files, flickr.read, "a Flickr token file (*.token.txt or *.token)"),
}


def detect_format(config: DataConfig) -> str:
    folder = Path(config.path)
    if not folder.exists():
        raise CapsightError(
            f"data.path: {folder} does not exist. Set it to the folder of your images and captions."
        )
    if not folder.is_dir():
        raise CapsightError(
            f"data.path: {folder} is a file. Give the folder that holds both the captions and "
            "the images, so that both are versioned."
        )
    wanted = list(_FORMATS) if config.format == "auto" else [config.format]
    found = [name for name in wanted if _FORMATS[name][0](folder)]
    if not found:
        expected = " or ".join(_FORMATS[name][2] for name in wanted)
        raise CapsightError(f"data.path: {folder} does not hold {expected}. Check the path.")
    if len(found) > 1:
        raise CapsightError(
            f"data.path: {folder} holds both {' and '.join(found)} captions. "
            "Set data.format to one of them."
        )
    return found[0]


def read_captioned(config: DataConfig) -> Source:
    source = _FORMATS[detect_format(config)][1](Path(config.path))
    if config.labels:
        add_labels(source, Path(config.path))
    if "val" not in source.splits:
        _hold_out_validation(source, config.validation_share)
    for split in ("train", "val"):
        if not source.splits.get(split):
            first = f" First problem: {source.problems[0]}." if source.problems else ""
            raise CapsightError(
                f"{config.path}: no captioned image is left for the {split} split.{first} "
                "Add images, or change data.validation_share."
            )
    return source


def _hold_out_validation(source: Source, share: float) -> None:
    """By a hash of the name, so that an image keeps its split as the dataset grows."""
    samples = source.splits.get("train", [])
    source.splits = {"train": [], "val": []}
    for sample in samples:
        source.splits["val" if stable_fraction(sample.key) < share else "train"].append(sample)
