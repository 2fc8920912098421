"""How newly prepared data differs from what DVC recorded last, which makes later stages stale."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from capsight.data.pixel_range import PixelRange
from capsight.data.shards import MANIFEST, read_manifest
from capsight.workspace.dvc.stage import locked_stages
from capsight.workspace.paths import WorkspacePaths


def changes_in_reading(paths: WorkspacePaths) -> list[str]:
    """None the first time, or where the earlier data is not in DVC's cache."""
    if "prepare" not in locked_stages(paths):
        return []
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        # DVC has deleted the earlier output by now, so it comes from the cache.
        with Repo(str(paths.root)) as repo:
            (output,) = repo.find_outs_by_path(str(paths.prepared))
            files = {"/".join(key): own.value for key, _, own in output.get_obj() or ()}
            with open(output.cache.oid_to_path(files[MANIFEST]), "rb") as manifest:
                before = json.load(manifest)
    except (DvcException, OSError, KeyError, ValueError):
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
            sum(own["rows"] for own in manifest["splits"].get(split, ())),
        )
    yield "the number of captions", manifest.get("counts", {}).get("captions", 0)
    stored = manifest.get("pixel_range")
    yield "the range of deep images", PixelRange(**stored) if stored else "none"
