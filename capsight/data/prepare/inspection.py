"""Reads a dataset as `prepare` would, and keeps nothing."""

import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from capsight.config.sections.data import SourceConfig
from capsight.data.prepare.pipeline import first_problems, objection, pack_all
from capsight.data.prepare.rows import Rules
from capsight.data.prepare.splits import with_splits
from capsight.data.readers import open_source
from capsight.data.samples import SPLITS
from capsight.data.shards import Shards
from capsight.utils.terminal import Report

_SAMPLES_SHOWN, _PROBLEMS_SHOWN = 20, 100_000


def inspect(path: str, config: SourceConfig, report: Report) -> dict[str, Any]:
    source = with_splits(open_source(path, config), config.validation_share, keep_test=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        counts, first_lost = pack_all(source, folder, Rules(source.kind, keep_images=False), report)
        splits = {split: Shards(folder, split) for split in SPLITS if split in source.splits}
        rows = ((split, row) for split, shards in splits.items() for row in range(len(shards)))
        return {
            "format": source.format,
            "images": sum(map(len, splits.values())),
            "captions": counts.get("captions", 0),
            "classes": len(source.classes),
            "skipped": counts["skipped_images"],
            "splits": {split: len(shards) for split, shards in splits.items()},
            "duplicates_across_splits": counts["duplicates_across_splits"],
            "objection": objection(counts, first_lost, config)
            .partition("\n")[0]
            .removesuffix(" The first are:")
            or None,
            "problem_count": counts["problems"],
            "problems": first_problems(folder, _PROBLEMS_SHOWN),
            "samples": [_sample(splits[s], row, s) for s, row in islice(rows, _SAMPLES_SHOWN)],
        }


def _sample(shards: Shards, row: int, split: str) -> dict[str, Any]:
    return {
        "image": shards.value(row, "key"),
        **{column: shards.value(row, column) for column in ("width", "height", "captions")},
        "labels": [shards.classes[label] for label in shards.value(row, "labels")],
        "split": split,
    }
