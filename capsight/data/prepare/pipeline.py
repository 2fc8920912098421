"""Streams a source's images, still encoded, into shards."""

import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa

from capsight.config.sections.data import DataConfig, PixelsConfig, SourceConfig
from capsight.config.sections.runtime import RayConfig
from capsight.data.io.split_names import SPLITS
from capsight.data.io.zips import ZipMember
from capsight.data.pixel_range import Spread, choose_range
from capsight.data.prepare.chunks import FACTS, PackedChunk, chunks, pack
from capsight.data.prepare.corrections import Correction, corrected
from capsight.data.prepare.division import Division, divide
from capsight.data.prepare.feedback import captions_after_feedback
from capsight.data.prepare.packed import Embed, PackedDataset
from capsight.data.prepare.resharding import write_queries, write_splits
from capsight.data.prepare.rows import Rules
from capsight.data.prepare.splits import SplitPlan, used_by, with_background
from capsight.data.prepare.suspicions import (
    FLAT_LEVELS,
    about_captions,
    about_classes,
    about_images,
    caption_fault,
)
from capsight.data.samples import Problem, Source
from capsight.data.shards import (
    FORMAT_VERSION,
    GROUPS,
    MANIFEST,
    QUERIES,
    WITH_PIXEL_RANGE,
    Shards,
)
from capsight.errors import CapsightError, printable
from capsight.ray_cluster import on_cluster
from capsight.utils.files import write_json
from capsight.utils.parallel import in_processes, usable_cores
from capsight.utils.terminal import Report

PROBLEMS = "problems.txt"
_CAPTIONS_LOOKED_AT = 2000
_CHUNKS_NOT_WORTH_PROCESSES = 3
_SECONDS_BETWEEN_REPORTS = 5
_LOSSES_SHOWN, _LOSSES_KEPT = 10, 100_000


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
            if problem.loses_image and self.lost <= _LOSSES_KEPT:
                self.first_lost.append(problem)
        return self.problems - before


class Outcome(NamedTuple):
    images: int
    counts: dict[str, int]
    lost: list[Problem]
    """The first of the problems that lost an image."""
    warnings: list[str]
    caption_fault: str
    """What the captions look like, if they describe nothing."""


class Preparation(NamedTuple):
    """Prepared data that waits for approval."""

    folder: Path
    division: Division
    outcome: Outcome


def prepare(
    source: Source,
    folder: Path,
    config: SourceConfig,
    report: Report,
    *,
    drafts: Path | None = None,
    workers: int | None = None,
    ray: RayConfig | None = None,
    embed: Embed | None = None,
    corrections: Sequence[Correction] = (),
    earlier: pa.Table | None = None,
    approve: Callable[[Preparation], None] = lambda _: None,
) -> dict[str, int]:
    """Packs and divides a source, and returns the counts. Shards wait in `drafts` until approved.

    `earlier` is the last preparation's table of records.
    """
    drafts = drafts or folder.with_name(f"{folder.name}.drafts")
    # Its shards are links to the drafts, which are about to be written again.
    shutil.rmtree(divided := drafts / "divided", ignore_errors=True)
    plan, source = (
        SplitPlan.of(source, config),
        with_background(corrected(source, corrections, report)),
    )
    outcome = pack_all(
        used_by(plan, source), drafts, Rules.of(source.kind, config), report, workers, ray
    )
    listing = f"All problems are listed in {drafts / PROBLEMS}."
    if refusal := objection(outcome, config):
        raise CapsightError(f"{refusal}\n{listing}")
    division = divide(PackedDataset(drafts, embed), plan, corrections, earlier)
    outcome = with_division(outcome, division)
    if refusal := empty_split(division):
        raise CapsightError(f"{refusal}\n{listing}")
    for warning in outcome.warnings:
        report(f"warning: {printable(warning)}")
    divided.mkdir()
    captions = captions_after_feedback(division, corrections, report)
    manifest = division.packed.manifest | {"splits": write_splits(division, divided, captions)}
    if isinstance(config, DataConfig) and config.query_columns and source.kind == "captions":
        manifest |= write_queries(division, divided, config.query_columns)
        if columns := manifest.get("query_columns"):
            report(printable(f"The values of {', '.join(columns)} are short queries too."))
    write_json(divided / MANIFEST, manifest | {"counts": outcome.counts})
    shutil.copy(drafts / PROBLEMS, divided)
    approve(Preparation(divided, division, outcome))
    folder.mkdir(parents=True, exist_ok=True)
    for optional in (GROUPS, QUERIES):
        (folder / optional).unlink(missing_ok=True)
    # The manifest goes last: without it, the folder is not taken for prepared data.
    for path in sorted(divided.iterdir(), key=lambda path: path.name == MANIFEST):
        shutil.move(path, folder / path.name)
    shutil.rmtree(drafts)
    return outcome.counts


def with_division(outcome: Outcome, division: Division) -> Outcome:
    """Adds the splits' sizes to the counts, and the copies that were left out to the problems."""
    with (division.packed.folder / PROBLEMS).open("a", encoding="utf-8") as listing:
        copies = _Tally(listing).add(division.problems())
    counts = {f"{split}_images": size for split, size in division.sizes.items()} | outcome.counts
    counts |= {"duplicates_across_splits": copies, "problems": counts.pop("problems") + copies}
    return outcome._replace(counts=counts)


def pack_all(
    source: Source,
    folder: Path,
    rules: Rules,
    report: Report,
    workers: int | None = None,
    ray: RayConfig | None = None,
) -> Outcome:
    """Packs every chunk into the split that the data gives it, whatever the source's state."""
    (folder / FACTS).mkdir(parents=True, exist_ok=True)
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
    for top in (folder, folder / FACTS):
        write_json(top / MANIFEST, manifest | contents | {"splits": splits})

    counts = {"captions": captions} if source.kind == "captions" else {}
    counts |= {"skipped_images": tally.lost, "problems": tally.problems}
    texts = _some_captions(Shards(folder, list(splits)))
    warnings = [*about_captions(texts)]
    warnings += [*about_classes(source), *about_images(flat, images)]
    if rules.pixels != PixelsConfig() and not deep:
        warnings.append("data.pixels has no effect: all the images are ordinary 8-bit ones.")
    return Outcome(images, counts, tally.first_lost, warnings, caption_fault(texts))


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
    lost = outcome.counts["skipped_images"]
    listed = "".join(f"\n  {problem}" for problem in outcome.lost[:_LOSSES_SHOWN])
    total = outcome.images + lost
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
    if not total:
        return "No image is left to train on. Add images."
    return "" if config.code_captions else outcome.caption_fault


def empty_split(division: Division) -> str:
    """Why a split has no image, if one has none."""
    if not (empty := [split for split, size in division.sizes.items() if not size]):
        return ""
    cause, groups = "Add images, or change validation_share.", len(set(division.groups.tolist()))
    if copies := len(division.left_out):
        cause = (
            f"{copies:,} were left out as copies of held-out images. Give each split other images."
        )
    elif groups < len(division.packed):
        cause = (
            f"Copies and equal values of the group column make {groups} groups of the images, and "
            "a group is never divided. Add other images, or change data.group_column."
        )
    return f"No image is left for the {empty[0]} split. {cause}"


def first_problems(folder: Path, count: int) -> list[str]:
    with (folder / PROBLEMS).open(encoding="utf-8") as listing:
        return [line.rstrip("\n") for line in islice(listing, count)]
