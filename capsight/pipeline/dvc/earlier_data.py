"""How newly prepared data differs from what DVC recorded last, which makes later stages stale."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from capsight.config.stage_names import Stage
from capsight.data.pixel_range import PixelRange
from capsight.data.shards import MANIFEST, read_manifest
from capsight.errors import CapsightError
from capsight.pipeline.dvc.stage import locked_stages
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import read_json


def changes_in_reading(paths: WorkspacePaths) -> list[str]:
    """How the prepared data has changed. Empty if DVC's cache lacks the earlier data."""
    outputs = locked_stages(paths).get(Stage.PREPARE, {}).get("outs", ())
    hashes = [
        output["md5"] for output in outputs if Path(output["path"]) == WorkspacePaths.prepared
    ]
    if not hashes:
        return []
    from capsight.pipeline.dvc.cache import opened_cache

    try:
        # DVC has deleted the earlier output by now, so it comes from the cache.
        with opened_cache(paths) as cache:
            files = cache.members(hashes[0])
            before = read_json(cache.path(files[MANIFEST]))
    except (CapsightError, KeyError):
        return []
    now = read_manifest(paths.prepared)
    changes = [
        f"{name} was {old} and is {new}"
        for (name, old), (_, new) in zip(_facts(before), _facts(now), strict=True)
        if old != new
    ]
    with (paths.prepared / (first := now["splits"]["train"][0]["file"])).open("rb") as shard:
        is_alike = files.get(first) == hashlib.file_digest(shard, "md5").hexdigest()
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
