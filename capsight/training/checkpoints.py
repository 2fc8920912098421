"""Resume checkpoints: whole or absent, verified before use, and pruned to the last few.

Each is a bundle with its optimiser's state, and `progress.json`; frozen weights that can be
fetched again are left out. `checkpoint.json` holds the digests of all those files.
"""

import os
import shutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from capsight.config.sections.runtime import ResumeConfig
from capsight.errors import ResourceError
from capsight.models.weights import on_host
from capsight.utils.files import (
    file_digest,
    flush_to_disk,
    read_if_sound,
    read_json,
    replacing,
    write_json,
)
from capsight.utils.terminal import Report

FORMAT_VERSION = 1
HEADER, _PROGRESS, _DRAFT = "checkpoint.json", "progress.json", "draft"


@dataclass(frozen=True)
class TrainerState:
    """What a run has reached, besides its weights and optimiser. Stored as `progress.json`."""

    step: int
    seconds: float
    unreported: list[dict[str, float]]
    """The figures of the steps since the last report."""

    @classmethod
    def load(cls, checkpoint: Path) -> "TrainerState":
        return cls(**read_json(checkpoint / _PROGRESS))


def newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 9), reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def newest_sound(folder: Path, report: Report) -> Path | None:
    """Damaged ones are set aside, so that they are not counted among those kept."""
    for checkpoint in newest_first(folder):
        if not (damage := damage_in(checkpoint)):
            return checkpoint
        aside = checkpoint.with_name(f"damaged-{checkpoint.name}")
        shutil.rmtree(aside, ignore_errors=True)
        checkpoint.rename(aside)
        earlier = "the one before" if newest_first(folder) else "the start"
        report(f"warning: {checkpoint} is damaged ({damage}). Going back to {earlier}.")
    return None


def damage_in(checkpoint: Path) -> str:
    stored = (read_if_sound(checkpoint / HEADER, FORMAT_VERSION) or {}).get("sha256")
    if not stored or not isinstance(stored, dict):
        return f"{HEADER} is unreadable"
    for name, digest in stored.items():
        if not (checkpoint / name).is_file() or file_digest(checkpoint / name) != digest:
            return f"{name} is not as it was written"
    return ""


class Saved(Protocol):
    """What is trained: a bundle, or a task's own network."""

    def progress(self) -> dict[str, Tensor]: ...

    def with_optimizer(self, state: dict[str, Tensor]) -> "Saved": ...

    def save_progress(self, folder: Path, weights: Mapping[str, Tensor]) -> None: ...


class CheckpointWriter:
    """Writes checkpoints. In the background, training waits only for a copy in memory."""

    def __init__(
        self,
        folder: Path,
        bundle: Saved,
        config: ResumeConfig,
        upload: Callable[[Path], None] | None = None,
    ) -> None:
        self._folder, self._bundle, self._keep, self._upload = folder, bundle, config.keep, upload
        self.seconds_writing = 0.0
        """The duration of the latest checkpoint."""
        self.copies = config.in_background
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, reached: TrainerState, optimizer_state: dict[str, Tensor]) -> None:
        self.wait()
        bundle = self._bundle.with_optimizer(optimizer_state)
        weights = on_host(bundle.progress(), self.copies)
        self._writing = self._thread.submit(self._write, reached, bundle, weights)
        if not self.copies:
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def raise_any_failure(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def _write(self, reached: TrainerState, bundle: Saved, weights: dict[str, Tensor]) -> None:
        final = self._folder / f"step-{reached.step:09}"
        started = time.monotonic()
        try:
            with replacing(final, _DRAFT) as draft:
                bundle.save_progress(draft, weights)
                write_json(draft / _PROGRESS, asdict(reached))
                digests = {path.name: file_digest(path) for path in sorted(draft.iterdir())}
                write_json(draft / HEADER, {"format_version": FORMAT_VERSION, "sha256": digests})
                flush_to_disk(*draft.iterdir(), draft)
            flush_to_disk(self._folder)
        except OSError as error:
            last = next(iter(newest_first(self._folder)), None)
            kept = f" The one of step {step_of(last)} is kept." if last else ""
            cause = os.strerror(error.errno) if error.errno else error
            raise ResourceError(
                f"{final}: this checkpoint could not be written ({cause}).{kept} "
                "Free some disk space, and run the same command again."
            ) from error
        for old in newest_first(self._folder)[self._keep :]:
            # Under another name first, or a kill here would leave what looks like damage.
            shutil.rmtree(old.rename(draft))
        if self._upload:
            self._upload(final)
        self.seconds_writing = time.monotonic() - started
