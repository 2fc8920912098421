"""params.yaml with a run's overrides, which only ever go into the run's own copy."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from capsight.config.documents import apply_overrides, dump_yaml, flatten, parse_yaml, read_document
from capsight.config.loading import load_config, merged
from capsight.config.schema import Config
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import read_text, write_atomically
from capsight.utils.locks import is_held, waiting_for
from capsight.utils.signed_urls import VARIABLE, remember_signature, remember_signatures
from capsight.utils.terminal import Report

# The first release wrote overrides into the user's file, and left this journal if it was killed.
_BEFORE = WorkspacePaths.state / "params.before.yaml"
_DURING = WorkspacePaths.state / "params.during.yaml"
_LOCK = WorkspacePaths.state / "run.lock"


def outputs_locked(paths: WorkspacePaths, report: Report) -> AbstractContextManager[None]:
    """Held while the workspace's outputs are replaced, or are read for long."""
    return waiting_for(paths.home / _LOCK, report, "the workspace's outputs to be free")


def plain(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A caller's values may be paths or NumPy's numbers."""
    return json.loads(json.dumps(dict(overrides), default=str))


def unsigned_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides by dotted key, with each URL's signature moved out of them."""
    return {
        key: remember_signature(value) if isinstance(value, str) else value
        for key, value in flatten(overrides).items()
    }


def unsigned_params(paths: WorkspacePaths, report: Report) -> str:
    """The text of params.yaml, after moving any URL's signature out of that file."""
    text = read_text(paths.params)
    if (unsigned := remember_signatures(text)) != text:
        write_atomically(paths.params, unsigned.encode())
        report(
            "A URL's signature was moved out of params.yaml, so that it stays out of git and "
            f"MLflow. Another machine needs the signed URL in {VARIABLE}."
        )
    return unsigned


def overridden(text: str, base: Config, config: Config, overrides: Mapping[str, Any]) -> str:
    """The text of params.yaml for DVC, which knows no task's default `data`."""
    document = parse_yaml(text, WorkspacePaths.params, keep_comments=True)
    if not overrides and all("data" in task for task in document.get("evaluate", {}).values()):
        return text
    apply_overrides(document, plain(merged(base, overrides)))
    for name, task in config.evaluate.items():
        if name in document.get("evaluate", {}):
            document["evaluate"][name].setdefault("data", task.data)
    return dump_yaml(document)


def current_config(paths: WorkspacePaths, overrides: Mapping[str, Any] | None = None) -> Config:
    finish_old_journal(paths)
    return load_config(paths.params, overrides)


def finish_old_journal(paths: WorkspacePaths) -> None:
    params, before, during = paths.params, paths.root / _BEFORE, paths.root / _DURING
    if not before.exists() or is_held(paths.root / _LOCK):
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
