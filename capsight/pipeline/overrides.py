"""params.yaml with a run's overrides, which only ever go into the run's own copy."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from capsight.config.documents import apply_overrides, dump_yaml, flatten, parse_yaml
from capsight.config.loading import merged
from capsight.config.migration import RENAMED, rename_keys
from capsight.config.schema import Config
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import read_text, write_atomically
from capsight.utils.locks import waiting_for
from capsight.utils.signed_urls import VARIABLE, remember_signature, remember_signatures
from capsight.utils.terminal import Report

_LOCK = WorkspacePaths.state / "run.lock"


def outputs_locked(paths: WorkspacePaths, report: Report) -> AbstractContextManager[None]:
    """The lock to hold while the workspace's outputs are replaced, or are read for long."""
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
    changes = plain(merged(base, overrides))
    # Renaming makes training stale, so it is done only where an old key would outrank a change.
    if any(key.startswith(tuple(RENAMED.values())) for key in changes):
        rename_keys(document)
    apply_overrides(document, changes)
    for name, task in config.evaluate.items():
        if name in document.get("evaluate", {}):
            document["evaluate"][name].setdefault("data", task.data)
    return dump_yaml(document)
