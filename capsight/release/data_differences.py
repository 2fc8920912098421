"""How the training data of runs differs: in its counts, and image by image from the first run's."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from capsight.data.shards import MANIFEST, Shards, read_manifest
from capsight.pipeline.paths import WorkspacePaths
from capsight.release.comparison import Entry

if TYPE_CHECKING:
    from capsight.pipeline.dvc.cache import Cache

_HASH, _MOST_IMAGES, _NAMED = "data.prepared.md5", 2_000_000, 3
_COUNTS = {
    "train_images": "training images",
    "val_images": "validation images",
    "test_images": "test images",
    "captions": "captions",
    "skipped_images": "images left out",
}


class _ImageHashes(NamedTuple):
    pixels: int
    annotations: int


_Images = dict[tuple[str, str], _ImageHashes]
"""Images by split and name, since splits may use the same names."""


class _PreparedData(NamedTuple):
    counts: dict[str, Any]
    images: _Images | None


def data_differences(
    entries: Sequence[Entry], paths: WorkspacePaths | None
) -> dict[str, list[str]]:
    """Images are compared where the workspace's DVC cache has both runs' prepared data."""
    hashes = [entry.tags.get(_HASH, "") for entry in entries]
    if len(distinct := list(filter(None, dict.fromkeys(hashes)))) < 2:
        return {}
    found = _read_all(distinct, paths) if paths else {}
    counts = [
        found[md5].counts if md5 in found else e.counts
        for md5, e in zip(hashes, entries, strict=True)
    ]
    rows = {"hash": [md5[:8] for md5 in hashes]}
    for key, name in _COUNTS.items():
        if len({count[key] for count in counts if key in count}) > 1:
            rows[name] = [f"{count[key]:,}" if key in count else "" for count in counts]
    first = found[distinct[0]].images if distinct[0] in found else None
    for place, md5 in enumerate(hashes):
        if first and md5 in found and (images := found[md5].images):
            for change, names in _changes(first, images).items():
                shown = ", ".join(names[:_NAMED]) + ", ..." * (len(names) > _NAMED)
                rows.setdefault(change, [""] * len(hashes))[place] = f"{len(names):,} ({shown})"
    return rows


def _changes(first: _Images, second: _Images) -> dict[str, list[str]]:
    both = [key for key in second if key in first]
    added, removed = (
        [key for key in a if key not in b] for a, b in ((second, first), (first, second))
    )
    moved = {(key[1], second[key]) for key in added} & {(key[1], first[key]) for key in removed}
    found = {
        "images added": [key for key in added if (key[1], second[key]) not in moved],
        "images removed": [key for key in removed if (key[1], first[key]) not in moved],
        "images changed": [key for key in both if second[key].pixels != first[key].pixels],
        "captions or labels changed": [
            key for key in both if second[key].annotations != first[key].annotations
        ],
        "in another split": [key for key in added if (key[1], second[key]) in moved],
    }
    return {
        change: [f"{name} in {split}" for split, name in keys]
        for change, keys in found.items()
        if keys
    }


def _read_all(hashes: Sequence[str], paths: WorkspacePaths) -> dict[str, _PreparedData]:
    from capsight.pipeline.dvc.cache import opened_cache

    with opened_cache(paths) as cache:
        return {md5: data for md5 in hashes if (data := _read(cache, md5))}


@contextmanager
def cached_prepared(cache: "Cache", md5: str) -> Iterator[Path | None]:
    """Prepared data as a folder of links, or None if DVC's cache lacks some of it."""
    files = {name: cache.path(member) for name, member in cache.members(md5).items()}
    with tempfile.TemporaryDirectory() as scratch:
        for name, path in files.items():
            Path(scratch, Path(name).name).symlink_to(path)
        is_whole = MANIFEST in files and all(path.exists() for path in files.values())
        yield Path(scratch) if is_whole else None


def _read(cache: "Cache", md5: str) -> _PreparedData | None:
    with cached_prepared(cache, md5) as folder:
        if not folder:
            return None
        manifest = read_manifest(folder)
        splits = {split: Shards(folder, split) for split in manifest["splits"]}
        counts = manifest.get("counts", {})
        if sum(map(len, splits.values())) > _MOST_IMAGES:
            return _PreparedData(counts, None)
        return _PreparedData(
            counts, dict(item for split in splits.items() for item in _images(*split))
        )


def _images(split: str, shards: Shards) -> Iterator[tuple[tuple[str, str], _ImageHashes]]:
    if not len(shards):
        return
    columns = ("key", "digest" if shards.has("digest") else "image", "captions", "labels")
    for shard in zip(*map(shards.column_by_shard, columns), strict=True):
        for key, pixels, captions, labels in zip(*shard, strict=True):
            # By name, since a new class renumbers the others.
            classes = [shards.classes[label] for label in labels or ()]
            yield (split, key), _ImageHashes(hash(pixels), hash(ascii((captions, classes))))
