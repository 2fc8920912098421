"""Reads a dataset as `prepare` would, and keeps nothing."""

import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from capsight.config.sections.data import SourceConfig
from capsight.data.io.split_names import SPLITS
from capsight.data.prepare.chunks import IMAGES_SHOWN
from capsight.data.prepare.pipeline import first_problems, objection, pack_all
from capsight.data.prepare.rows import Rules
from capsight.data.prepare.splits import with_splits
from capsight.data.readers import open_source
from capsight.data.shards import Shards
from capsight.utils.terminal import Report

_PROBLEMS_SHOWN = 100_000


def inspect(path: str, config: SourceConfig, report: Report) -> dict[str, Any]:
    source = with_splits(open_source(path, config), config.validation_share, keep_test=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rules = Rules.of(source.kind, config)._replace(shrink_to=None, keep_images=False)
        outcome = pack_all(source, folder, rules, report)
        counts, warnings = outcome.counts, outcome.warnings
        splits = {split: Shards(folder, split) for split in SPLITS if split in source.splits}
        rows = ((split, row) for split, shards in splits.items() for row in range(len(shards)))
        pixel_range = splits["train"].pixel_range
        return {
            "format": source.format,
            **{key: source.notes.get(key) for key in ("why", "columns")},
            "splitting": source.notes["splits"],
            "unused": source.unused,
            "pixel_range": pixel_range and pixel_range.model_dump(mode="json"),
            "warnings": warnings,
            "images": sum(map(len, splits.values())),
            "captions": counts.get("captions", 0),
            "classes": len(source.classes),
            "skipped": counts["skipped_images"],
            "splits": {split: len(shards) for split, shards in splits.items()},
            "duplicates_across_splits": counts["duplicates_across_splits"],
            "objection": objection(outcome, config)
            .partition("\n")[0]
            .removesuffix(" The first are:")
            or None,
            "problem_count": counts["problems"],
            "problems": first_problems(folder, _PROBLEMS_SHOWN),
            "samples": [_sample(splits[s], row, s) for s, row in islice(rows, IMAGES_SHOWN)],
        }


def _sample(shards: Shards, row: int, split: str) -> dict[str, Any]:
    return {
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
