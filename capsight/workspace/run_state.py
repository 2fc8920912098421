"""What a training run keeps between attempts. It lies outside the outputs, which DVC deletes."""

import hashlib
import json
import os
import shutil
import socket
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from capsight.config.documents import flatten, read_document
from capsight.config.schema import Config
from capsight.errors import MAY_PASS, CapsightError
from capsight.utils.files import flush_to_disk, read_text, read_versioned, write_json
from capsight.workspace import paths as layout

FORMAT_VERSION = 1
_HEADER, _RETIRED = "run.json", "retired-"
_TRAINING_SECTIONS = {"start_from", "tokenize", "images", "model", "optimizer", "train"}
# Long enough for a stopped attempt to write its last checkpoint.
_SECONDS_FOR_THE_LOCK = 30


def identity(config: Config, data_digests: Mapping[str, str]) -> dict[str, Any]:
    """Without the defaults, so that a release that adds a setting knows earlier runs again."""
    settings = config.model_dump(mode="json", include=_TRAINING_SECTIONS, exclude_defaults=True)
    return flatten(settings) | {f"the data ({name})": own for name, own in data_digests.items()}


@dataclass(frozen=True)
class RunState:
    folder: Path

    @classmethod
    def of(cls, home: Path, identity: Mapping[str, Any]) -> "RunState":
        name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:20]
        return cls(home / layout.RUNS / name)

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def best(self) -> Path:
        return self.folder / "best"

    @property
    def versions(self) -> Path:
        """The bundles of `train.checkpoint_every`."""
        return self.folder / "versions"

    @property
    def event_log(self) -> Path:
        return self.folder / "spool"

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def summary(self) -> Path:
        """Written last: with it, the run is finished."""
        return self.folder / "summary.json"

    @property
    def is_retired(self) -> bool:
        return self.folder.name.startswith(_RETIRED)

    def differences(self, identity: Mapping[str, Any]) -> list[str]:
        own = read_versioned(self.folder / _HEADER, FORMAT_VERSION)["identity"]
        return sorted(key for key in {*own, *identity} if own.get(key) != identity.get(key))

    @contextmanager
    def held(self, identity: Mapping[str, Any]) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        holder, lock = self.folder / "holder.txt", FileLock(self.folder / "lock")
        try:
            lock.acquire(timeout=_SECONDS_FOR_THE_LOCK)
        except Timeout as error:
            raise CapsightError(
                f"{self.folder}: {read_text(holder)} is training this very run. "
                f"Wait for it, or stop it. {MAY_PASS}"
            ) from error
        try:
            holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
            if not (header := self.folder / _HEADER).exists():
                write_json(header, {"format_version": FORMAT_VERSION, "identity": identity})
                flush_to_disk(header)
            read_versioned(header, FORMAT_VERSION)
            yield
        finally:
            lock.release()


def all_states(home: Path) -> list[RunState]:
    """The latest first."""
    headers = sorted((home / layout.RUNS).glob(f"*/{_HEADER}"), key=lambda p: -p.stat().st_mtime)
    return [RunState(header.parent) for header in headers]


def retire_recorded(home: Path, root: Path) -> None:
    """A finished run is kept until DVC has recorded it, since DVC too may be killed.

    Only its spool stays then, in case MLflow has not had all of it.
    """
    lock = root / "dvc.lock"
    stage = (read_document(lock).get("stages", {}) if lock.exists() else {}).get("pretrain", {})
    recorded = {entry.get("md5") for entry in stage.get("outs", [])}
    for state in all_states(home):
        if state.is_retired or not state.summary.exists():
            continue
        if hashlib.md5(state.summary.read_bytes(), usedforsecurity=False).hexdigest() in recorded:
            folder = state.folder.rename(state.folder.with_name(_RETIRED + uuid.uuid4().hex))
            for part in (state.checkpoints, state.best, state.versions, state.model):
                shutil.rmtree(folder / part.name, ignore_errors=True)
