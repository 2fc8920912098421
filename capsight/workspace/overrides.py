"""Overrides that last for one run.

DVC reads parameters from params.yaml alone, so they are written there and taken out afterwards.
A journal lets the next run take them out if this one is killed.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from capsight.config.documents import apply_overrides, dump_yaml, read_document
from capsight.config.loading import load_config, merged
from capsight.config.schema import Config
from capsight.utils.files import write_atomically
from capsight.workspace.paths import WorkspacePaths

_BEFORE, _DURING = (
    WorkspacePaths.state / "params.before.yaml",
    WorkspacePaths.state / "params.during.yaml",
)


@contextmanager
def exclusive_run(
    paths: WorkspacePaths, overrides: Mapping[str, Any], report: Callable[[str], None]
) -> Iterator[Config]:
    """Wait for the workspace, and hold it with the overrides in force."""
    (paths.state).mkdir(exist_ok=True)
    lock = FileLock(paths.state / "run.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        report("Waiting for another run in this workspace to end.")
        lock.acquire()
    try:
        _restore(paths)
        config = load_config(paths.params, overrides)
        if overrides or not _suits_dvc(paths.params):
            _apply(paths, overrides, config)
        yield config
    finally:
        try:
            _restore(paths)
        finally:
            lock.release()


def current_config(paths: WorkspacePaths, overrides: Mapping[str, Any] | None = None) -> Config:
    """params.yaml without the overrides of a run that holds the workspace now."""
    before = paths.root / _BEFORE
    return load_config(before if before.exists() else paths.params, overrides)


def _suits_dvc(path: Path) -> bool:
    """DVC reads UTF-8 only, and knows no task's default `data`."""
    raw, tasks = path.read_bytes(), read_document(path).get("evaluate", {})
    is_utf8 = b"\0" not in raw and raw.decode(errors="ignore").encode() == raw
    return is_utf8 and all("data" in task for task in tasks.values())


def _apply(paths: WorkspacePaths, overrides: Mapping[str, Any], config: Config) -> None:
    params = paths.params
    document = read_document(params, keep_comments=True)
    # Through JSON, since a caller's values may be paths or NumPy's numbers.
    changes = json.dumps(merged(load_config(params), overrides), default=str)
    apply_overrides(document, json.loads(changes))
    # A task that the overrides add needs the defaults that dvc.yaml refers to.
    for name, task in config.evaluate.items():
        if name in document.get("evaluate", {}):
            document["evaluate"][name].setdefault("data", task.data)
    overridden = dump_yaml(document).encode()
    write_atomically(paths.root / _DURING, overridden)
    write_atomically(paths.root / _BEFORE, params.read_bytes())
    write_atomically(params, overridden)


def _restore(paths: WorkspacePaths) -> None:
    params, before, during = paths.params, paths.root / _BEFORE, paths.root / _DURING
    if not before.exists():
        return
    if params.read_bytes() == during.read_bytes():
        write_atomically(params, before.read_bytes())
    elif params.read_bytes() != before.read_bytes():
        edited = read_document(params, keep_comments=True)
        _undo(edited, read_document(before), read_document(during))
        write_atomically(params, dump_yaml(edited).encode())
    before.unlink()
    during.unlink()


def _undo(edited: dict[str, Any], before: dict[str, Any], during: dict[str, Any]) -> None:
    """Take the overrides out of a file that its user changed meanwhile, keeping those changes."""
    for key in before.keys() | during.keys():
        versions = [document.get(key) for document in (edited, before, during)]
        if all(isinstance(version, dict) for version in versions):
            _undo(edited[key], before[key], during[key])
        elif edited.get(key) == during.get(key):
            if key in before:
                edited[key] = before[key]
            else:
                edited.pop(key, None)
