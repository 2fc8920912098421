"""Brings the dvc.yaml, dvc.lock and run cache of an earlier release up to date."""

import hashlib
import re
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

from capsight.config.code import Code, code_by_stage, without_revisions
from capsight.config.documents import dump_yaml, parse_yaml, read_document
from capsight.config.schema import Config
from capsight.errors import CapsightError
from capsight.pipeline.dvc.code_stamps import read_code, stamp_content
from capsight.pipeline.dvc.errors import explained_dvc_error
from capsight.pipeline.overrides import outputs_locked
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import write_atomically
from capsight.utils.locks import locked
from capsight.utils.terminal import report
from capsight.workspace.scaffold import template

_STAGES = re.compile(r"capsight stage (generate|prepare|vocabulary|tokenize|pretrain|evaluate)\b")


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


def _stamp_path(stage: str) -> str:
    return f"{WorkspacePaths.code.as_posix()}/{stage}.json"


def _add_to_pipeline(stages: dict[str, Any]) -> bool:
    has_changed = False
    for entry in stages.values():
        entry = entry.get("do", entry)
        if found := _STAGES.match(str(entry.get("cmd"))):
            stamp = _stamp_path("evaluate@${key}" if found[1] == "evaluate" else found[1])
            is_single_task = found[1] == "evaluate" and "${key}" not in entry["cmd"]
            if stamp not in entry.get("deps", ()) and not is_single_task:
                entry.setdefault("deps", []).append(stamp)
                has_changed = True
    if has_changed and "code" not in stages:
        newest = parse_yaml(template("dvc.yaml").decode(), "dvc.yaml", keep_comments=True)
        stages["code"] = newest["stages"]["code"]
    return has_changed


def _add_to_lock(lock: dict[str, Any], paths: WorkspacePaths, config: Config) -> bool:
    """Records the code that the outputs were made by: no revision, and their plug-ins."""
    has_changed, codes = False, code_by_stage(config)
    for name, entry in (lock.get("stages") or {}).items():
        name = name.removesuffix("@scenes") if name.startswith("generate") else name
        if name not in codes:
            continue
        recorded = read_code(_earlier_stamp(paths, name))
        code = {k: recorded.get(k, digest) for k, digest in without_revisions(codes[name]).items()}
        has_changed |= _add_stamp(entry, name, code)
    return has_changed


def _add_to_run_cache(paths: WorkspacePaths) -> None:
    """So that going back to earlier parameters still trains nothing. Stages with plug-ins rerun."""
    from dvc.repo import Repo
    from dvc.stage.cache import _get_cache_hash  # DVC has no public way to add an entry.

    with explained_dvc_error(), Repo(str(paths.root)) as repo:
        folder = Path(repo.stage_cache.cache_dir)
    for path in list(folder.glob("*/*/*")):
        with suppress(CapsightError):  # DVC passes over a damaged entry too.
            entry = read_document(path)
            if found := _STAGES.match(command := str(entry.get("cmd"))):
                task = command[found.end() :].strip(' "')
                if _add_stamp(entry, f"{found[1]}@{task}".removesuffix("@"), {}):
                    key, name = _get_cache_hash(dict(entry), key=True), _get_cache_hash(entry)
                    write_atomically(folder / key[:2] / key / name, dump_yaml(entry).encode())


def _add_stamp(entry: dict[str, Any], stage: str, code: Code) -> bool:
    """Adds that dependency to DVC's record of a stage, unless it has it."""
    deps, content = entry.get("deps", []), stamp_content(code)
    if any(dependency["path"] == _stamp_path(stage) for dependency in deps):
        return False
    md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
    stamp = {"path": _stamp_path(stage), "hash": "md5", "md5": md5, "size": len(content)}
    entry["deps"] = sorted([*deps, stamp], key=itemgetter("path"))
    return True


def _earlier_stamp(paths: WorkspacePaths, stage: str) -> Path:
    """Where earlier releases noted a stage's plug-ins, among its outputs."""
    name, _, task = stage.partition("@")
    folder = {"prepare": paths.data_report, "pretrain": paths.training}.get(name, paths.evaluation)
    return folder / task / "code.json"
