"""Brings the dvc.yaml, dvc.lock and run cache of an earlier release up to date."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

from capsight.config.code import without_revisions
from capsight.config.documents import dump_yaml, read_document
from capsight.config.schema import Config
from capsight.config.stage_names import Stage
from capsight.errors import CapsightError
from capsight.pipeline.dvc.code_stamps import read_code, stamp_content
from capsight.pipeline.dvc.errors import explained_dvc_error
from capsight.pipeline.dvc.pipeline_file import stage_entry
from capsight.pipeline.dvc.unwatched import vocabulary_stamp
from capsight.pipeline.overrides import outputs_locked
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.stages import STAGES, code_by_stage, parse_command, stamp_path
from capsight.utils.files import write_atomically
from capsight.utils.locks import locked
from capsight.utils.terminal import report


def add_code_dependencies(paths: WorkspacePaths, config: Config) -> None:
    """Makes each stage depend on its file in artifacts/code, without making it stale by that."""
    with locked(paths.lock_file("migration")):
        pipeline = read_document(paths.pipeline, keep_comments=True)
        # The lock goes first: with the new pipeline and the old lock, everything would rerun.
        if paths.lock.exists() and _add_to_lock(read_document(paths.lock), paths, config):
            with outputs_locked(paths, report):
                _add_to_lock(lock := read_document(paths.lock), paths, config)
                write_atomically(paths.lock, dump_yaml(lock).encode())
        if _add_to_pipeline(pipeline.get("stages") or {}):
            _add_to_run_cache(paths)
            write_atomically(paths.pipeline, dump_yaml(pipeline).encode())
            report("dvc.yaml now has the stage `code`, by which DVC sees upgrades. Commit it.")


def _stamp_of(entry: Mapping[str, Any]) -> Path | None:
    found = parse_command(entry.get("cmd"))
    return stamp_path(*found) if found and STAGES[found[0]].plugins else None


def _add_to_pipeline(stages: dict[str, Any]) -> bool:
    has_changed = False
    for entry in (entry.get("do", entry) for entry in stages.values()):
        if (stamp := _stamp_of(entry)) and stamp.as_posix() not in entry.get("deps", ()):
            entry.setdefault("deps", []).append(stamp.as_posix())
            has_changed = True
    if has_changed:
        stages.setdefault(str(Stage.CODE), stage_entry(Stage.CODE))
    return has_changed


def _add_to_lock(lock: dict[str, Any], paths: WorkspacePaths, config: Config) -> bool:
    """Records the code that the outputs were made by: no revision, and their plug-ins."""
    has_changed, codes = False, code_by_stage(config)
    for entry in (lock.get("stages") or {}).values():
        if (stamp := _stamp_of(entry)) and stamp.stem in codes:
            recorded = read_code(_earlier_stamp(paths, stamp.stem))
            plugins = without_revisions(codes[stamp.stem])
            code = {name: recorded.get(name, digest) for name, digest in plugins.items()}
            # A vocabulary that was learned for nothing is no reason to train again.
            data = vocabulary_stamp(config) if stamp.stem == Stage.VOCABULARY else None
            has_changed |= _add_stamp(entry, stamp, stamp_content(code, data))
    return has_changed


def _add_to_run_cache(paths: WorkspacePaths) -> None:
    """Migrates DVC's run cache, so that earlier parameters without plug-ins train nothing."""
    from dvc.repo import Repo
    from dvc.stage.cache import _get_cache_hash  # DVC has no public way to add an entry.

    with explained_dvc_error(), Repo(str(paths.root)) as repo:
        folder = Path(repo.stage_cache.cache_dir)
    for path in list(folder.glob("*/*/*")):
        with suppress(CapsightError):  # DVC passes over a damaged entry too.
            entry = read_document(path)
            if (stamp := _stamp_of(entry)) and _add_stamp(entry, stamp, stamp_content({})):
                key, name = _get_cache_hash(dict(entry), key=True), _get_cache_hash(entry)
                write_atomically(folder / key[:2] / key / name, dump_yaml(entry).encode())


def _add_stamp(entry: dict[str, Any], stamp: Path, content: bytes) -> bool:
    """Adds the stamp to the deps in DVC's record of a stage, unless it is there."""
    deps, path = entry.get("deps", []), stamp.as_posix()
    if any(dependency["path"] == path for dependency in deps):
        return False
    md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
    added = {"path": path, "hash": "md5", "md5": md5, "size": len(content)}
    entry["deps"] = sorted([*deps, added], key=itemgetter("path"))
    return True


def _earlier_stamp(paths: WorkspacePaths, stage: str) -> Path:
    """Where earlier releases noted a stage's plug-ins, among its outputs."""
    name, _, task = stage.partition("@")
    folders: dict[str, Path] = {Stage.PREPARE: paths.data_report, Stage.PRETRAIN: paths.training}
    return folders.get(name, paths.evaluation) / task / "code.json"
