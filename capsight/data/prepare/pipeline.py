"""Streams a source's images, still encoded, into shards."""

import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from capsight.config.sections.data import PixelsConfig, SourceConfig
from capsight.config.sections.runtime import RayConfig
from capsight.data.io.split_names import SPLITS
from capsight.data.io.zips import ZipMember
from capsight.data.pixel_range import Spread, choose_range
from capsight.data.prepare.chunks import PackedChunk, chunks, pack
from capsight.data.prepare.duplicates import duplicates_across
from capsight.data.prepare.rows import Rules
from capsight.data.prepare.suspicions import (
    FLAT_LEVELS,
    about_captions,
    about_classes,
    about_images,
    caption_fault,
)
from capsight.data.samples import Problem, Source
from capsight.data.shards import FORMAT_VERSION, MANIFEST, WITH_PIXEL_RANGE, Shards, read_manifest
from capsight.errors import CapsightError, printable
from capsight.ray_cluster import on_cluster
from capsight.utils.files import write_json
from capsight.utils.parallel import in_processes, usable_cores
from capsight.utils.terminal import Report

PROBLEMS = "problems.txt"
_CAPTIONS_LOOKED_AT = 2000
_CHUNKS_NOT_WORTH_PROCESSES = 3
_SECONDS_BETWEEN_REPORTS = 5
_LOSSES_SHOWN = 10


@dataclass
class _Tally:
    listing: TextIO
    problems: int = 0
    lost: int = 0
    first_lost: list[Problem] = field(default_factory=list)

    def add(self, problems: Iterable[Problem]) -> int:
        before = self.problems
        for problem in problems:
            print(problem, file=self.listing)
            self.problems += 1
            self.lost += problem.loses_image
            if problem.loses_image and self.lost <= _LOSSES_SHOWN:
                self.first_lost.append(problem)
        return self.problems - before


class Outcome(NamedTuple):
    counts: dict[str, int]
    first_lost: list[Problem]
    warnings: list[str]
    caption_fault: str
    """What the captions look like, if they describe nothing."""


def prepare(
    source: Source,
    folder: Path,
    config: SourceConfig,
    report: Report,
    *,
    drafts: Path | None = None,
    workers: int | None = None,
    ray: RayConfig | None = None,
    approve: Callable[[Path, list[str]], None] = lambda *_: None,
) -> dict[str, int]:
    """Packs a source, and returns the counts. Shards wait in `drafts` until they are approved."""
    drafts = drafts or folder.with_name(f"{folder.name}.drafts")
    outcome = pack_all(source, drafts, Rules.of(source.kind, config), report, workers, ray)
    counts, warnings = outcome.counts, outcome.warnings
    if refusal := objection(outcome, config):
        raise CapsightError(f"{refusal}\nAll problems are listed in {drafts / PROBLEMS}.")
    for warning in warnings:
        report(f"warning: {printable(warning)}")
    approve(drafts, warnings)
    folder.mkdir(parents=True, exist_ok=True)
    splits = read_manifest(drafts)["splits"].values()
    # The manifest goes last: without it, the folder is not taken for prepared data.
    for name in (*(shard["file"] for shards in splits for shard in shards), PROBLEMS, MANIFEST):
        shutil.move(drafts / name, folder / name)
    shutil.rmtree(drafts)
    return counts


def pack_all(
    source: Source,
    folder: Path,
    rules: Rules,
    report: Report,
    workers: int | None = None,
    ray: RayConfig | None = None,
) -> Outcome:
    """Packs every chunk, whatever the source's state."""
    folder.mkdir(parents=True, exist_ok=True)
    splits: dict[str, list[dict[str, Any]]] = {s: [] for s in SPLITS if s in source.splits}
    manifest: dict[str, Any] = {"format_version": FORMAT_VERSION, "source_format": source.format}
    images = captions = reused = flat = 0
    spreads: dict[str, list[Spread]] = {split: [] for split in SPLITS}
    last_report = time.monotonic()
    with (folder / PROBLEMS).open("w", encoding="utf-8") as listing:
        tally = _Tally(listing)
        for packed in _packed_chunks(source, folder, rules, workers, ray):
            splits[packed.split] += packed.shards
            tally.add(packed.problems)
            spreads[packed.split] += packed.spreads
            flat += packed.flat
            rows = sum(shard["rows"] for shard in packed.shards)
            images, captions = images + rows, captions + packed.captions
            reused += rows * packed.was_done
            if time.monotonic() - last_report > _SECONDS_BETWEEN_REPORTS:
                report(f"{images:,} images read, {tally.lost:,} unusable")
                last_report = time.monotonic()
        if reused:
            report(f"{reused:,} images were packed by an earlier run")
        contents = {"kind": source.kind, "classes": source.classes, "categories": source.categories}
        if deep := list(chain.from_iterable(spreads.values())):
            pixel_range = choose_range(spreads["train"] or deep, rules.pixels)
            manifest |= {
                "format_version": WITH_PIXEL_RANGE,
                "pixel_range": pixel_range.model_dump(),
            }
            flat += sum(image.levels(pixel_range) < FLAT_LEVELS for image in deep)
        write_json(folder / MANIFEST, manifest | contents | {"splits": splits})
        duplicates = tally.add(
            duplicates_across({split: Shards(folder, split) for split in splits})
        )

    counts = {f"{split}_images": sum(e["rows"] for e in shards) for split, shards in splits.items()}
    counts |= {"captions": captions} if source.kind == "captions" else {}
    counts |= {"skipped_images": tally.lost, "duplicates_across_splits": duplicates}
    counts |= {"problems": tally.problems}
    write_json(folder / MANIFEST, manifest | contents | {"splits": splits, "counts": counts})
    texts = _some_captions(Shards(folder, list(splits)))
    warnings = [*about_captions(texts)]
    warnings += [*about_classes(source), *about_images(flat, images)]
    if rules.pixels != PixelsConfig() and not deep:
        warnings.append("data.pixels has no effect: all the images are ordinary 8-bit ones.")
    return Outcome(counts, tally.first_lost, warnings, caption_fault(texts))


def _some_captions(shards: Shards) -> list[str]:
    rows = range(0, len(shards), max(1, math.ceil(len(shards) / _CAPTIONS_LOOKED_AT)))
    # A few images that each repeat their own captions are not labelled.
    return [text for row in rows for text in dict.fromkeys(shards.value(row, "captions"))]


def _packed_chunks(
    source: Source, folder: Path, rules: Rules, workers: int | None, ray: RayConfig | None
) -> Iterator[PackedChunk]:
    one_thread = partial(pack, folder=folder, rules=rules, threads=1)
    if ray and ray.enabled:
        return on_cluster(one_thread, chunks(source.records()), ray, folder)
    workers = usable_cores() if workers is None else workers
    rest = chunks(source.records())
    first = list(islice(rest, _CHUNKS_NOT_WORTH_PROCESSES + 1))
    is_small = len(first) <= _CHUNKS_NOT_WORTH_PROCESSES
    all_chunks = chain((first.pop(0) for _ in range(len(first))), rest)
    # Each process would fetch a remote archive anew.
    if (
        is_small
        or workers < 2
        or any(isinstance(file, ZipMember) and file.fs for file in source.files)
    ):
        # Pillow releases the GIL, so threads share the work on large images.
        return (pack(chunk, folder, rules, max(1, workers)) for chunk in all_chunks)
    return in_processes(one_thread, all_chunks, workers)


def objection(outcome: Outcome, config: SourceConfig) -> str:
    """Why this data cannot be trained on, if it cannot."""
    counts, first_lost = outcome.counts, outcome.first_lost
    sizes = {split: counts[f"{split}_images"] for split in SPLITS if f"{split}_images" in counts}
    lost, listed = counts["skipped_images"], "".join(f"\n  {problem}" for problem in first_lost)
    total = sum(sizes.values()) + lost
    if lost == total > 0:
        return (
            f"None of the {total} images is usable. If they lie elsewhere, name their folder with "
            f"--images or data.images. The first are:{listed}"
        )
    if lost > config.max_skipped_share * total:
        return (
            f"{lost} of {total} images are unusable, more than max_skipped_share "
            f"({config.max_skipped_share}) allows. Repair them, or raise that share. "
            f"The first are:{listed}"
        )
    if empty := [split for split, size in sizes.items() if not size]:
        return (
            f"No image is left for the {empty[0]} split. Add images, or change "
            f"validation_share.{listed}"
        )
    return "" if config.code_captions else outcome.caption_fault


def first_problems(folder: Path, count: int) -> list[str]:
    with (folder / PROBLEMS).open(encoding="utf-8") as listing:
        return [line.rstrip("\n") for line in islice(listing, count)]
