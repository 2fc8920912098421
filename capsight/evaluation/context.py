"""What every task works with: the machine, the caches, and its data as shards."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from torch import Tensor

from capsight.config.fingerprint import fingerprint
from capsight.config.sections.data import SourceConfig, is_url
from capsight.config.sections.runtime import RuntimeConfig
from capsight.config.sections.tasks import IMAGES_PER_STEP, TaskConfig
from capsight.data.fingerprints import data_fingerprint
from capsight.data.prepare.pipeline import PROBLEMS, prepare
from capsight.data.prepare.source_paths import hashable
from capsight.data.prepare.splits import with_background, with_splits
from capsight.data.readers import open_source
from capsight.data.shards import MANIFEST, Shards, is_prepared
from capsight.data.transforms.preprocessing import Preprocessing, stack_pixels
from capsight.errors import CapsightError
from capsight.models.hardware import Hardware
from capsight.training.distributed.world import World, current_world
from capsight.training.loading.data_loader import choose_workers, prefetch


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
    """So that one command looks over each source only once."""

    def batches(
        self, part: "Part", preprocessing: Preprocessing
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        """This rank's share of the rows, in order, with their normalised images on the device."""
        runtime, device, share = (
            self.runtime,
            self.hardware.device,
            self.world.share(len(part.rows)),
        )
        size = (part.split == "test" and runtime.test_batch_size) or runtime.eval_batch_size
        own = part.rows[share.start : share.stop]
        batches = [own[start : start + size] for start in range(0, len(own), size)]
        load = partial(_pixels, part.shards, preprocessing, batches)
        loaded = prefetch(
            load, range(len(batches)), choose_workers(runtime.workers, device), device
        )
        for rows, pixels in zip(batches, loaded, strict=True):
            yield rows, preprocessing.normalize(pixels, device)


def _pixels(
    shards: Shards, view: Preprocessing, batches: list[Sequence[int]], batch: int
) -> Tensor:
    return stack_pixels([view.resize(shards.image(row)) for row in batches[batch]])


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
        self._task, split = task, task.split or ("val" if needs_captions else "test")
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

    def absolute(place: str) -> str:
        return (
            place if is_url(place) else str((context.base / os.path.expanduser(place)).absolute())
        )

    path, config = absolute(task.data), task.reading or SourceConfig()
    if not is_url(path) and is_prepared(Path(path)):
        return Path(path)
    keep_test = task.split == "test" and not labelled
    name = _digest(f"{path} {fingerprint(config)} {labelled} {keep_test}")
    config = config.model_copy(update={"images": config.images and absolute(config.images)})
    if name in context.prepared:
        return context.prepared[name]
    home = context.cache / "datasets" / name
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        folder = home / _version(path, config, labelled)
        if not (folder / MANIFEST).exists():
            context.report(f"Preparing {task.data}")
            source = open_source(path, config, labelled)
            source = with_background(with_splits(source, config.validation_share, keep_test))
            drafts, workers = home / "drafts", context.runtime.workers
            prepare(source, folder, config, context.report, drafts=drafts, workers=workers)
            for stale in (other for other in home.iterdir() if other.is_dir() and other != folder):
                shutil.rmtree(stale)
    if (folder / PROBLEMS).stat().st_size:
        context.report(f"{task.data} has problems, which are listed in {folder / PROBLEMS}")
    return context.prepared.setdefault(name, folder)


def _version(path: str, config: SourceConfig, labelled: bool) -> str:
    if Path(path).suffix == ".json":
        # Annotations name images that lie elsewhere.
        path, config = hashable(path, config, open_source(path, config, labelled))
    return data_fingerprint(path, config)[:16]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
