"""Reads a dataset as `prepare` would, and keeps nothing."""

import tempfile
from pathlib import Path
from typing import Any

from capsight.config.sections.data import SourceConfig
from capsight.data.io.split_names import SPLITS
from capsight.data.prepare.chunks import IMAGES_SHOWN
from capsight.data.prepare.division import divide
from capsight.data.prepare.packed import PackedDataset
from capsight.data.prepare.pipeline import (
    empty_split,
    first_problems,
    objection,
    pack_all,
    with_division,
)
from capsight.data.prepare.rows import Rules
from capsight.data.prepare.splits import SplitPlan
from capsight.data.readers import open_source
from capsight.data.shards import Shards
from capsight.utils.terminal import Report

_PROBLEMS_SHOWN = 100_000


def inspect(path: str, config: SourceConfig, report: Report) -> dict[str, Any]:
    source = open_source(path, config)
    plan = SplitPlan.of(source, config)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rules = Rules.of(source.kind, config)._replace(shrink_to=None, keep_images=False)
        outcome = pack_all(source, folder, rules, report)
        division = divide(packed := PackedDataset(folder), plan)
        outcome, images = with_division(outcome, division), packed.images
        counts, warnings = outcome.counts, outcome.warnings
        # Captions' splits go by the data's names for them, where it has any.
        is_as_given = source.kind == "captions" and len(source.splits) > 1
        splits = packed.given if is_as_given else division.wanted
        sizes = {name: int((splits == number).sum()) for number, name in enumerate(SPLITS)}
        pixel_range = images.pixel_range
        return {
            "format": source.format,
            **{key: source.notes.get(key) for key in ("why", "columns")},
            "splitting": str(division.plan),
            "unused": source.unused,
            "pixel_range": pixel_range and pixel_range.model_dump(mode="json"),
            "warnings": warnings,
            "images": len(images),
            "captions": counts.get("captions", 0),
            "classes": len(source.classes),
            "skipped": counts["skipped_images"],
            "splits": {name: size for name, size in sizes.items() if size},
            "prepared_splits": division.sizes,
            "duplicates_across_splits": counts["duplicates_across_splits"],
            "objection": (objection(outcome, config) or empty_split(division))
            .partition("\n")[0]
            .removesuffix(" The first are:")
            or None,
            "problem_count": counts["problems"],
            "problems": first_problems(folder, _PROBLEMS_SHOWN),
            "samples": [
                _sample(packed, row, SPLITS[splits[row]])
                for row in range(min(len(images), IMAGES_SHOWN))
            ],
        }


def _sample(packed: PackedDataset, row: int, split: str) -> dict[str, Any]:
    shards = packed.images
    return {
        "id": packed.id(row),
        "image": shards.value(row, "key"),
        **{column: shards.value(row, column) for column in ("width", "height", "captions")},
        "labels": [shards.classes[label] for label in shards.value(row, "labels")],
        "split": split,
        "grey_levels": _grey_levels(shards, row),
    }


def _grey_levels(shards: Shards, row: int) -> int | None:
    """How many distinct greys it has as a model gets it, before it is resized."""
    if not shards.value(row, "image"):
        return None  # Hundreds of images before it were unusable.
    return sum(map(bool, shards.image(row).convert("L").histogram()))
