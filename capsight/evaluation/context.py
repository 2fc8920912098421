"""What every task works with: the machine, the caches, and its data as shards."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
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
from capsight.data.fingerprints import data_fingerprint, stamps_digest
from capsight.data.io.locations import Location
from capsight.data.io.tars import is_tar
from capsight.data.prepare.pipeline import PROBLEMS, prepare
from capsight.data.prepare.source_paths import files_outside, hashable
from capsight.data.prepare.splits import with_background, with_splits
from capsight.data.readers import open_source
from capsight.data.shards import MANIFEST, Shards, is_prepared
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.errors import CapsightError, printable
from capsight.inference.feature_cache import FeatureCache
from capsight.models.hardware import Hardware
from capsight.plugins import READERS
from capsight.training.distributed.world import World, current_world
from capsight.training.loading.frozen_features import shard_batches
from capsight.utils.files import original_base
from capsight.utils.locks import locked


@dataclass(frozen=True)
class EvalContext:
    runtime: RuntimeConfig
    hardware: Hardware
    cache: Path
    report: Callable[[str], None]
    base: Path = Path()
    """Where the tasks' relative paths start."""
    world: World = field(default_factory=current_world)
    prepared: dict[str, Path] = field(default_factory=dict)
    """The prepared datasets, so that one command looks over each source only once."""
    shared: Path | None = None
    """The cache for what is known by its content, if copies of a workspace have one in common."""
    home: Path | None = None
    """The workspace, if `base` is the folder of one of its runs."""

    @cached_property
    def features(self) -> FeatureCache:
        folder = self.shared or self.cache
        return FeatureCache(
            folder and folder / "features",
            self.runtime.feature_cache_gb,
            self.report,
            in_turns=self.world.world_size == 1,
        )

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
        self._task, split = task, task.scored_split
        self.scored = Part.of(self.folder, [split], task.step_limit)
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
    keep_test = task.split == "test" and not labelled
    code = READERS.code_of(config.format)
    name = _digest(f"{path} {fingerprint(config)} {labelled} {keep_test}{code or ''}")
    config = config.model_copy(update={"images": config.images and absolute(config.images)})
    if name in context.prepared:
        return context.prepared[name]
    cache = context.shared if context.shared and base == context.home else context.cache
    home = cache / "datasets" / name
    with locked(home / "lock"):
        folder = home / _version(path, config, labelled)
        if not (folder / MANIFEST).exists():
            context.report(f"Preparing {task.data}")
            source = open_source(path, config, labelled)
            if source.unused:
                context.report(printable(f"{task.data}: not used: {', '.join(source.unused)}"))
            source = with_background(with_splits(source, config.validation_share, keep_test))
            drafts, workers = home / "drafts", context.runtime.workers
            prepare(source, folder, config, context.report, drafts=drafts, workers=workers)
            for stale in (other for other in home.iterdir() if other.is_dir() and other != folder):
                shutil.rmtree(stale)
    if (folder / PROBLEMS).stat().st_size:
        context.report(f"{task.data} has problems, which are listed in {folder / PROBLEMS}")
    return context.prepared.setdefault(name, folder)


def _version(path: str, config: SourceConfig, labelled: bool) -> str:
    """Changes with the data's files, and with the way that capsight reads them."""
    place, apart = Location.of(path), list[str]()
    # Annotations may name images that lie elsewhere.
    if not place.fs and not is_tar(place):
        apart = files_outside(open_source(path, config, labelled), [place])
    elif place.is_file() and not is_tar(place):
        path, config = hashable(path, config, open_source(path, config, labelled))
    stamps = [data_fingerprint(path, config, strict=True), stamps_digest(apart)]
    return _digest(ascii([*stamps, *revised(Stage.PREPARE)]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
