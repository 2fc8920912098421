"""Packs a source's images, still encoded, into shards."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa

from capsight.data.images import UnreadableImageError, open_image
from capsight.data.samples import Problem, Sample, Source
from capsight.data.shards import FORMAT_VERSION, MANIFEST, write_shard
from capsight.errors import CapsightError
from capsight.files import write_json

IMAGES_PER_SHARD = 1024
_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "image": pa.large_binary(),
        "captions": pa.list_(pa.string()),
        "labels": pa.list_(pa.int32()),
    }
)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prepare(
    source: Source, folder: Path, max_skipped_share: float, report: Callable[[str], None]
) -> dict[str, Any]:
    """Write the shards, the list of what was left out, and last the manifest. Gives the counts."""
    problems = list(source.problems)
    total = sum(map(len, source.splits.values())) + sum(p.loses_image for p in problems)
    missing = [
        Problem(sample.origin, f"{sample.image} does not exist", loses_image=True)
        for samples in source.splits.values()
        for sample in samples
        if isinstance(sample.image, Path) and not sample.image.exists()
    ]
    _check_losses(problems + missing, total, max_skipped_share)

    folder.mkdir(parents=True, exist_ok=True)
    splits: dict[str, list[dict[str, Any]]] = {}
    # Pillow and Arrow release the GIL, so threads use every core.
    with ThreadPoolExecutor(usable_cores()) as pool:
        for split, samples in source.splits.items():
            starts = range(0, len(samples), IMAGES_PER_SHARD)
            paths = [folder / f"{split}-{number:05}.arrow" for number in range(len(starts))]
            chunks = [samples[start : start + IMAGES_PER_SHARD] for start in starts]
            splits[split] = []
            for entry, left_out in pool.map(_pack, paths, chunks):
                splits[split].append(entry)
                problems.extend(left_out)
                report(f"{split}: packed {len(splits[split])} of {len(paths)} shards")
    _check_losses(problems, total, max_skipped_share)

    counts = {f"{split}_images": sum(e["rows"] for e in shards) for split, shards in splits.items()}
    if not all(counts.values()):
        raise CapsightError(f"A split has no readable image. Last problem: {problems[-1]}.")
    counts["skipped_images"] = sum(problem.loses_image for problem in problems)
    counts["problems"] = len(problems)
    (folder / "problems.txt").write_text("".join(f"{p}\n" for p in problems), encoding="utf-8")
    manifest = {"source_format": source.format, "classes": source.classes, "splits": splits}
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **manifest, "counts": counts})
    return counts


def _pack(path: Path, samples: Sequence[Sample]) -> tuple[dict[str, Any], list[Problem]]:
    rows, problems = [], []
    for sample in samples:
        try:
            open_image(sample.image)
        except UnreadableImageError as error:
            problems.append(Problem(sample.origin, f"{sample.key}: {error.cause}", True))
            continue
        encoded = sample.image if isinstance(sample.image, bytes) else sample.image.read_bytes()
        values = (sample.key, encoded, sample.captions, sample.labels)
        rows.append(dict(zip(_SCHEMA.names, values, strict=True)))
    return write_shard(path, rows, _SCHEMA), problems


def _check_losses(problems: Sequence[Problem], total: int, max_share: float) -> None:
    lost = [problem for problem in problems if problem.loses_image]
    if len(lost) > max_share * total:
        listed = "".join(f"\n  {problem}" for problem in lost[:10])
        raise CapsightError(
            f"{len(lost)} of {total} images are unusable, more than data.max_skipped_share "
            f"({max_share}) allows. Repair them, or raise that share. The first are:{listed}"
        )
