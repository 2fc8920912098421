"""What a training run keeps between attempts. It lies outside the outputs, which DVC deletes."""

import hashlib
import json
import os
import shutil
import socket
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from capsight.config.documents import flatten
from capsight.config.migration import with_current_keys
from capsight.config.preset_files import PUBLISHED_RECIPE, preset_overrides
from capsight.config.schema import Config
from capsight.config.stage_names import Stage
from capsight.errors import CapsightError, TransientError
from capsight.pipeline.dvc.stage import locked_stages
from capsight.pipeline.paths import Subpath, WorkspacePaths
from capsight.utils.files import (
    flush_to_disk,
    read_if_sound,
    read_json,
    read_text,
    write_json,
)
from capsight.utils.locks import LockHeldError, is_held, locked
from capsight.utils.terminal import report

FORMAT_VERSION = 2
"""Version 1 left out the settings that had the defaults of its time."""
_HEADER, _RETIRED, _DATA = "run.json", "retired-", "the data"
_TRAINING_SECTIONS = {"start_from", "tokenize", "images", "model", "optimizer", "train"}
# Long enough for a stopped attempt to write its last checkpoint.
_SECONDS_FOR_THE_LOCK = 30


def identity(config: Config, data_digests: Mapping[str, str]) -> dict[str, Any]:
    """The settings and data digests that decide a run's result."""
    settings = flatten(config.model_dump(mode="json", include=_TRAINING_SECTIONS))
    return settings | {f"{_DATA} ({name})": digest for name, digest in data_digests.items()}


def changed_settings(config: Config) -> set[str]:
    """The keys of `identity` that are not at their defaults."""
    changed = config.model_dump(mode="json", include=_TRAINING_SECTIONS, exclude_defaults=True)
    return {key for key, value in flatten(changed).items() if value != {}}


@dataclass(frozen=True)
class RunState:
    folder: Path

    checkpoints = Subpath("checkpoints", "folder")
    best = Subpath("best", "folder")
    versions = Subpath("versions", "folder")
    """The bundles of `train.checkpoint_every`."""
    event_log = Subpath("spool", "folder")
    micro_batch = Subpath("micro_batch.json", "folder")
    """The size that a trial found. Later attempts keep it, since batch norm sees it."""
    model = Subpath("model", "folder")
    summary = Subpath("summary.json", "folder")
    """The file that is written last, and marks the run as finished."""

    @classmethod
    def of(cls, paths: WorkspacePaths, identity: Mapping[str, Any], config: Config) -> "RunState":
        """The state of this run, which a release with other keys may have begun."""
        name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:20]
        begun = (
            s for s in all_states(paths) if not (s.is_retired or s.differences(identity, config))
        )
        named = cls(paths.runs / name)
        return named if named.folder.exists() else next(begun, named)

    @property
    def is_finished(self) -> bool:
        try:
            return isinstance(read_json(self.summary), dict)
        except CapsightError:
            if self.summary.exists():
                report(f"warning: {self.summary} is damaged, so this run counts as unfinished.")
            return False

    @property
    def is_held(self) -> bool:
        return is_held(self.folder / "lock")

    @property
    def is_retired(self) -> bool:
        return self.folder.name.startswith(_RETIRED)

    def differences(self, identity: Mapping[str, Any], config: Config) -> list[str]:
        """A setting that the stored identity lacks had its default."""
        if not (header := read_if_sound(self.folder / _HEADER, FORMAT_VERSION, "identity")):
            return [f"what its damaged {_HEADER} no longer says"]
        stored = header["identity"]
        if header["format_version"] == 1:
            stored = _from_version_1(stored, identity)
        settings = flatten(config.model_dump(mode="json"))
        keys = {*stored, *changed_settings(config), *(identity.keys() - settings.keys())}
        return sorted(key for key in keys if stored.get(key) != identity.get(key))

    @contextmanager
    def held(self, identity: Mapping[str, Any]) -> Iterator[None]:
        holder = self.folder / "holder.txt"
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.folder / "lock", _SECONDS_FOR_THE_LOCK))
            except LockHeldError as error:
                raise TransientError(
                    f"{self.folder}: {read_text(holder)} is already training this run. "
                    "Wait for it, or stop it."
                ) from error
            holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
            if not read_if_sound(header := self.folder / _HEADER, FORMAT_VERSION, "identity"):
                # The folder's name is the identity's digest, so the header can be written again.
                if header.exists():
                    report(f"warning: {header} was damaged, and is written again.")
                write_json(header, {"format_version": FORMAT_VERSION, "identity": identity})
                flush_to_disk(header)
            yield


def _from_version_1(stored: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, Any]:
    """Migrates an identity, and drops digests of data that is no input now."""
    earlier = preset_overrides(PUBLISHED_RECIPE) | with_current_keys(stored)
    return {
        key: value
        for key, value in earlier.items()
        if value != {} and (key in identity or (key in stored and not key.startswith(_DATA)))
    }


def all_states(paths: WorkspacePaths) -> list[RunState]:
    """The workspace's training states, the latest first."""
    times: dict[RunState, float] = {}
    for header in paths.runs.glob(f"*/{_HEADER}"):
        with suppress(FileNotFoundError):  # Another run may be retiring it.
            times[RunState(header.parent)] = header.stat().st_mtime
    return sorted(times, key=times.__getitem__, reverse=True)


def retire_recorded(paths: WorkspacePaths) -> None:
    """A finished run is kept until DVC has recorded it, since DVC too may be killed.

    Only its event log stays then, in case MLflow has not had all of it.
    """
    stage = locked_stages(paths).get(Stage.PRETRAIN, {})
    recorded = {entry.get("md5") for entry in stage.get("outs", [])}
    with locked(paths.lock_file("states")):
        for state in all_states(paths):
            if state.is_retired or not state.summary.exists() or state.is_held:
                continue
            summary = hashlib.md5(state.summary.read_bytes(), usedforsecurity=False)
            if summary.hexdigest() in recorded:
                folder = state.folder.rename(state.folder.with_name(_RETIRED + uuid.uuid4().hex))
                for part in (state.checkpoints, state.best, state.versions, state.model):
                    shutil.rmtree(folder / part.name, ignore_errors=True)
