"""How newly prepared data differs from what DVC recorded last, which makes later stages stale."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from capsight.config.stage_names import Stage
from capsight.data.pixel_range import PixelRange
from capsight.data.records import RECORDS, read_records
from capsight.data.shards import MANIFEST, read_manifest
from capsight.errors import CapsightError
from capsight.pipeline.dvc.stage import locked_stages
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import read_json


def _earlier_files(paths: WorkspacePaths, output: Path) -> dict[str, tuple[str, Path]]:
    """Each file's hash and its place in DVC's cache. DVC has deleted the output itself by now."""
    outputs = locked_stages(paths).get(Stage.PREPARE, {}).get("outs", ())
    if not (hashes := [entry["md5"] for entry in outputs if Path(entry["path"]) == output]):
        return {}
    from capsight.pipeline.dvc.cache import opened_cache

    with suppress(CapsightError), opened_cache(paths) as cache:
        return {name: (md5, cache.path(md5)) for name, md5 in cache.members(hashes[0]).items()}
    return {}


def earlier_records(paths: WorkspacePaths) -> pa.Table | None:
    """The table of records that DVC recorded last, if its cache has it."""
    found = _earlier_files(paths, WorkspacePaths.data_report).get(RECORDS)
    return read_records(found[1], "Delete it, and run `dvc pull`.") if found else None


def changes_in_reading(paths: WorkspacePaths) -> list[str]:
    """How the prepared data has changed. Empty if DVC's cache lacks the earlier data."""
    files = _earlier_files(paths, WorkspacePaths.prepared)
    try:
        before = read_json(files[MANIFEST][1])
    except (CapsightError, KeyError):
        return []
    now = read_manifest(paths.prepared)
    changes = [
        f"{name} was {old} and is {new}"
        for (name, old), (_, new) in zip(_facts(before), _facts(now), strict=True)
        if old != new
    ]
    with (paths.prepared / (first := now["splits"]["train"][0]["file"])).open("rb") as shard:
        is_alike = files.get(first, [None])[0] == hashlib.file_digest(shard, "md5").hexdigest()
    return changes or ([] if is_alike else ["its samples are others"])


def _facts(manifest: dict[str, Any]) -> Iterator[tuple[str, object]]:
    yield "the format", manifest.get("source_format")
    yield "the kind", manifest.get("kind", "captions")
    yield "the number of classes", len(manifest.get("classes", ()))
    for split in ("train", "val", "test"):
        yield (
            f"the number of {split} images",
            sum(shard["rows"] for shard in manifest["splits"].get(split, ())),
        )
    yield "the number of captions", manifest.get("counts", {}).get("captions", 0)
    stored = manifest.get("pixel_range")
    yield "the range of deep images", PixelRange(**stored) if stored else "none"
