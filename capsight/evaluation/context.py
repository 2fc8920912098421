"""What every task works with: the machine, the caches, and its data as shards."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from capsight.config.code import revised
from capsight.config.fingerprint import fingerprint
from capsight.config.sections.data import SourceConfig, is_url
from capsight.config.sections.runtime import RuntimeConfig
from capsight.config.sections.tasks import IMAGES_PER_STEP, TaskConfig
from capsight.config.stage_names import Stage
from capsight.data.audit.neighbours import in_unflagged_group
from capsight.data.fingerprints import data_fingerprint, stamps_digest
from capsight.data.io.locations import Location
from capsight.data.io.tars import is_tar
from capsight.data.prepare.pipeline import PROBLEMS, prepare
from capsight.data.prepare.source_paths import files_outside, hashable
from capsight.data.readers import open_source
from capsight.data.records import RECORDS
from capsight.data.shards import MANIFEST, Shards, is_prepared, read_groups, read_manifest
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.errors import CapsightError, printable
from capsight.evaluation.similarity import similarity_features
from capsight.inference.feature_cache import FeatureCache
from capsight.models.hardware import Hardware
from capsight.plugins import READERS
from capsight.training.distributed.world import World, current_world, ranks_on_this_host
from capsight.training.loading.frozen_features import shard_batches
from capsight.utils.files import folder_digest, original_base, user_features
from capsight.utils.locks import locked
from capsight.utils.terminal import Report
from capsight.utils.vectors import Vectors


@dataclass(frozen=True)
class EvalContext:
    runtime: RuntimeConfig
    hardware: Hardware
    cache: Path
    report: Report
    base: Path = Path()
    """Where the tasks' relative paths start."""
    world: World = field(default_factory=current_world)
    prepared: dict[str, Path] = field(default_factory=dict)
    """The prepared datasets, so that one command looks over each source only once."""
    shared: Path | None = None
    """The cache for what is known by its content, if copies of a workspace have one in common."""
    home: Path | None = None
    """The workspace, if `base` is the folder of one of its runs."""
    finds_similar: bool = False
    """What `find_similar: auto` means for a task's data."""
    excluded: frozenset[int] = frozenset()
    """Digests of images that are not to be scored, nor their groups."""
    generated: Path | None = None
    """The folder of the data that the pipeline generates."""
    uses_user_cache: bool = False
    """Whether new features go to the cache that all the user's workspaces share."""

    @cached_property
    def features(self) -> FeatureCache:
        local = [folder / "features" for folder in [self.shared or self.cache] if folder]
        # Hosts pass features to each other through the workspace, which is what they share.
        is_on_one_host = self.world.world_size <= ranks_on_this_host()
        return FeatureCache(
            [user_features()] * (self.uses_user_cache and is_on_one_host) + local,
            self.runtime.feature_cache_gb,
            self.report,
            in_turns=self.world.world_size == 1,
        )

    def embed(self, shards: Shards) -> Vectors:
        return similarity_features(self.features, self.hardware, shards)

    def rank_rows(self, part: "Part") -> Sequence[int]:
        share = self.world.share(len(part.rows))
        return part.rows[share.start : share.stop]

    def batch_size(self, part: "Part") -> int:
        return (
            part.split == "test" and self.runtime.test_batch_size
        ) or self.runtime.eval_batch_size

    def batches(
        self, part: "Part", preprocessing: Preprocessing, rows: Sequence[int] | None = None
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        """This rank's share of the rows, in order, with their normalised images on the device."""
        rows, size = self.rank_rows(part) if rows is None else rows, self.batch_size(part)
        device, places = self.hardware.device, range(len(rows))
        for batch in shard_batches(part.shards, rows, preprocessing, size, device, places):
            yield [rows[place] for place in batch.keys], batch.images


@dataclass(frozen=True)
class Part:
    """The rows of a split that a task uses."""

    shards: Shards
    split: str
    rows: Sequence[int]

    @classmethod
    def of(cls, folder: Path, splits: Sequence[str], step_limit: int | None = None) -> "Part":
        shards = Shards(folder, splits)
        rows: Sequence[int] = range(len(shards))
        if step_limit and step_limit * IMAGES_PER_STEP < len(rows):
            # Not the first rows, since datasets are often sorted by class.
            order = np.random.default_rng(0).permutation(len(rows))
            rows = np.sort(order[: step_limit * IMAGES_PER_STEP]).tolist()
        return cls(shards, splits[-1], rows)

    def labels(self) -> list[list[int]]:
        return [self.shards.value(row, "labels") for row in self.rows]


class TaskData:
    """`scored` is reported on. All fitting and choosing is done on `fitted`, which it is not in."""

    def __init__(self, task: TaskConfig, context: EvalContext) -> None:
        needs_captions = task.needs_captions
        self.folder = _prepared(task, not needs_captions, context)
        has_test = "test" in read_manifest(self.folder)["splits"]
        self._task, split = task, task.split or ("test" if has_test else "val")
        self.scored = part = Part.of(self.folder, [split], task.step_limit)
        self.groups = read_groups(self.folder, split)[part.rows]
        """A label for each scored image, which related images share."""
        if context.excluded:
            is_excluded = [part.shards.digest(row) in context.excluded for row in part.rows]
            is_kept = in_unflagged_group(self.groups, is_excluded)
            self.scored = replace(part, rows=np.array(part.rows)[is_kept].tolist())
            self.groups = self.groups[is_kept]
        self._others = ["train", "val"] if split == "test" else ["train"]

    def fitted(self, limited: bool = True) -> Part:
        return Part.of(self.folder, self._others, self._task.step_limit if limited else None)

    def require(self, *kinds: str) -> "TaskData":
        if (kind := self.scored.shards.kind) not in kinds:
            raise CapsightError(
                f"{self._task.data} holds {kind}, but a task of the kind {self._task.kind} needs "
                f"{' or '.join(kinds)}. Give it other data."
            )
        return self


def _prepared(task: TaskConfig, labelled: bool, context: EvalContext) -> Path:
    """The data as it is, if it is prepared; else packed once, for all tasks and models."""

    config = task.reading or SourceConfig()
    base = original_base(context.base, context.home, task.data, config.images)

    def absolute(place: str) -> str:
        return place if is_url(place) else str((base / os.path.expanduser(place)).absolute())

    path = absolute(task.data)
    if not is_url(path) and is_prepared(Path(path)):
        return Path(path)
    # Similar shots matter only where the scored split is made here, and cost a pass over all.
    is_auto = context.finds_similar and not task.step_limit
    is_wanted = is_auto if config.find_similar == "auto" else config.find_similar
    reading = f"{fingerprint(config)} {labelled} {is_wanted}{READERS.code_of(config.format) or ''}"
    config = config.model_copy(update={"images": config.images and absolute(config.images)})
    if (name := _digest(f"{path} {reading}")) in context.prepared:
        return context.prepared[name]
    # Each run has its own copy of generated data, so that is known by its content.
    is_generated = context.generated and Path(path).is_relative_to(context.generated)
    content = folder_digest(Path(path)) if is_generated and os.path.isdir(path) else ""
    cache = (
        context.shared if context.shared and (content or base == context.home) else context.cache
    )
    home = cache / "datasets" / (_digest(f"{content} {reading}") if content else name)
    with locked(home / "lock"):
        folder = home / (_revised(content) if content else _version(path, config, labelled))
        if not (folder / MANIFEST).exists():
            context.report(f"Preparing {task.data}")
            source = open_source(path, config, labelled)
            if source.unused:
                context.report(printable(f"{task.data}: not used: {', '.join(source.unused)}"))
            prepare(
                source,
                folder,
                config,
                context.report,
                drafts=home / "drafts",
                workers=context.runtime.workers,
                embed=context.embed if is_wanted and len(source.splits) == 1 else None,
                approve=lambda done: done.division.write_records(done.folder / RECORDS),
            )
            for stale in (other for other in home.iterdir() if other.is_dir() and other != folder):
                shutil.rmtree(stale)
    if (folder / PROBLEMS).stat().st_size:
        context.report(f"{task.data} has problems, which are listed in {folder / PROBLEMS}")
    return context.prepared.setdefault(name, folder)


def _version(path: str, config: SourceConfig, labelled: bool) -> str:
    """A digest that changes with the data's files, and with how capsight reads them."""
    place, apart = Location.of(path), list[str]()
    # Annotations may name images that lie elsewhere.
    if not place.fs and not is_tar(place):
        apart = files_outside(open_source(path, config, labelled), [place])
    elif place.is_file() and not is_tar(place):
        path, config = hashable(path, config, open_source(path, config, labelled))
    return _revised(data_fingerprint(path, config, strict=True), stamps_digest(apart))


def _revised(*stamps: str) -> str:
    return _digest(ascii([*stamps, *revised(Stage.PREPARE)]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
