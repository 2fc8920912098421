"""Lists, applies and removes a workspace's runs."""

import shutil
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any

from capsight.api.results import ModelAddress, RunInfo
from capsight.config.stage_names import Stage
from capsight.errors import CapsightError
from capsight.pipeline.dvc.stage import locked_stages
from capsight.pipeline.overrides import outputs_locked
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.run_state import RunState, all_states
from capsight.pipeline.runs.disk import disk_bytes, remove_cached
from capsight.pipeline.runs.execution import apply_outputs
from capsight.pipeline.runs.experiments import remove_experiment
from capsight.pipeline.runs.folder import RunFolder, all_runs
from capsight.tracking.address import model_name
from capsight.tracking.event_log import EventLog
from capsight.utils.files import read_bytes, read_json, replace_keeping_backup
from capsight.utils.locks import locked
from capsight.utils.terminal import Report

_REPLACED = WorkspacePaths.state / "params.replaced.yaml"


def list_runs(paths: WorkspacePaths) -> list[RunInfo]:
    applied = _outputs_of(paths)
    found = [_info(run, applied) for run in all_runs(paths)]
    for state in _lone_states(paths):
        began = datetime.fromtimestamp(state.folder.stat().st_mtime, UTC)
        status = "running" if state.is_held else "stopped"
        when, size = began.isoformat(timespec="milliseconds"), disk_bytes(state.folder)
        found.append(RunInfo(state.folder.name, status, when, {}, None, None, size, False))
    return sorted(found, key=lambda info: info.submitted)


def apply_run(paths: WorkspacePaths, name: str, report: Report) -> None:
    from capsight.tracking.registry import find_version, move_candidate
    from capsight.tracking.store import open_store

    run = RunFolder.named(paths, name)
    with _idle(run), outputs_locked(paths, report):
        if not (model := _model(run)):
            raise CapsightError(f"{name} has not finished. Run its command again to resume.")
        apply_outputs(run, report)
        params = read_bytes(run.paths.params)
        if backup := replace_keeping_backup(paths.params, params, paths.root / _REPLACED):
            place = backup.relative_to(paths.root)
            report(f"params.yaml is now the run's. The one before is in {place}.")
        try:
            with open_store(paths.store) as client:
                version = find_version(client, model)
                if version.run_id != read_json(run.paths.receipt)["run_id"]:
                    raise CapsightError(f"{model} is another model here.")
                move_candidate(client, version.name, version.version)
        except CapsightError as error:
            paths.receipt.unlink()
            report(f"warning: it is not the candidate until `capsight run` registers it. {error}")


def remove_run(paths: WorkspacePaths, name: str, report: Report) -> int:
    for lone in _lone_states(paths):
        if lone.folder.name == name:
            if lone.is_held:
                raise CapsightError(f"{name} is running. Stop it first.")
            size = disk_bytes(lone.folder)
            shutil.rmtree(lone.folder)
            return size
    run = RunFolder.named(paths, name)
    with _idle(run), outputs_locked(paths, report):
        needed = _needed_by_versions(paths)
        others = [other for other in all_runs(paths) if other != run]
        folders, state = [run.folder], _state(run)
        if state and not state.is_held and state not in map(_state, others):
            # A finished run's record may still be on its way to MLflow.
            is_owed = run.header.is_finished and EventLog(state.event_log).is_waiting()
            folders += [] if is_owed else [state.folder]
        outputs, size = locked_stages(run.paths), disk_bytes(*folders, unshared=True)
        remove_experiment(run)
        for folder in folders:
            shutil.rmtree(folder)
        locks = [locked_stages(other) for other in (paths, *(o.paths for o in others))]
        return size + remove_cached(paths, outputs, locks, needed, report)


def _idle(run: RunFolder) -> AbstractContextManager[None]:
    return locked(run.lock, 1, f"{run.name} is running. Wait for it, or stop it first.")


def _info(run: RunFolder, applied: dict[str, Any]) -> RunInfo:
    header, state = run.header, _state(run)
    status = "running" if run.is_running else "finished" if header.is_finished else "stopped"
    return RunInfo(
        run.name,
        status,
        header.submitted,
        header.overrides,
        _model(run),
        header.error,
        disk_bytes(run.folder, *([state.folder] if state else [])),
        header.is_finished and _outputs_of(run.paths, header.outputs) == applied,
    )


def _outputs_of(paths: WorkspacePaths, only: dict[str, Any] | None = None) -> dict[str, Any]:
    stages = locked_stages(paths).items()
    return {k: v.get("outs") for k, v in stages if k != Stage.REGISTER and (not only or k in only)}


def _model(run: RunFolder) -> str | None:
    if not run.header.is_finished:
        return None
    receipt = read_json(run.paths.receipt)
    name = model_name(receipt["model"])
    return ModelAddress.of(f"models:/{name}/{receipt['version']}", run.home.root)


def _state(run: RunFolder) -> RunState | None:
    name = run.header.state
    return RunState(run.home.runs / name) if name and (run.home.runs / name).is_dir() else None


def _lone_states(paths: WorkspacePaths) -> list[RunState]:
    """Unfinished trainings that `dvc repro` or an earlier release began."""
    known = set(map(_state, all_runs(paths)))
    return [
        s
        for s in all_states(paths)
        if s not in known and not s.is_retired and not s.summary.exists()
    ]


def _needed_by_versions(paths: WorkspacePaths) -> set[str]:
    """DVC's hashes of the data that they were made from. Their weights lie in MLflow."""
    from capsight.tracking.store import every, open_store

    if paths.store.is_still_to_be_made:
        return set()
    with open_store(paths.store) as client:
        tags = [
            tag for version in every(client.search_model_versions) for tag in version.tags.items()
        ]
    return {value for key, value in tags if key.startswith("data.") and key.endswith(".md5")}
