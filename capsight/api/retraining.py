"""Whether there is anything to retrain on, and whether now is the time."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from capsight.api.runs import list_runs
from capsight.config.documents import flatten
from capsight.config.schema import Config
from capsight.data.fingerprints import data_fingerprint
from capsight.errors import CapsightError, TransientError
from capsight.tracking.model_uri import DIGEST_TAG
from capsight.utils.files import read_if_sound, write_json
from capsight.utils.terminal import Report
from capsight.workspace.dvc.stage import locked_stages
from capsight.workspace.paths import WorkspacePaths
from capsight.workspace.provenance import CONTENT_TAG, labelled_content
from capsight.workspace.runs.execution import executing
from capsight.workspace.runs.folder import RunFolder
from capsight.workspace.runs.submission import Snapshot, submit

FORMAT_VERSION = 1
_EXAMINED = WorkspacePaths.state / "examined.json"
_CHECK = "data-check"


def has_new_files(paths: WorkspacePaths, config: Config) -> bool:
    """Since `reason_not_to_retrain` last examined the data. No file is read."""
    examined = read_if_sound(paths.root / _EXAMINED, FORMAT_VERSION, "fingerprint")
    return not examined or examined["fingerprint"] != _fingerprint(paths, config)


def reason_not_to_retrain(
    snapshot: Snapshot, overrides: Mapping[str, Any], report: Report
) -> str | None:
    """The caller sees to it that only one process asks at a time."""
    paths = snapshot.paths
    if busy := [own.name for own in list_runs(paths) if own.status == "running"]:
        return f"{busy[0]} is running"
    # Noted first, so that data that cannot be trained on fails once, and not at every look.
    seen = {"format_version": FORMAT_VERSION, "fingerprint": _fingerprint(paths, snapshot.config)}
    write_json(paths.root / _EXAMINED, seen)
    submission = replace(submit(snapshot, overrides), run=RunFolder(paths.work / _CHECK))
    try:
        # DVC's run cache then spares the real run these stages.
        with executing(submission, report) as execution:
            stages = list(execution.ask(report, "plan"))
            for stage in stages[: stages.index("prepare") + 1]:
                execution.ask(report, "reproduce", stage)
            now = _marks(submission.run.paths)
        versions = _versions(paths, submission.config)
    except TransientError:
        (paths.root / _EXAMINED).unlink()
        raise
    finally:
        shutil.rmtree(submission.run.folder, ignore_errors=True)
    # The candidate's too, or a model that the gates refuse would be trained again and again.
    same = (
        f"{address} was trained on this very labelled data"
        for address, tags in versions.values()
        if now & set(tags.items())
    )
    return next(same, None)


def champion_as_start(
    paths: WorkspacePaths, config: Config, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Those overrides, and the ones that start from the champion, if there is one."""
    if not (champion := _versions(paths, config).get("champion")):
        return dict(overrides)
    start = {"start_from.path": champion[0], "start_from.sha256": champion[1][DIGEST_TAG]}
    return start | {"model.backbone.pretrained": False} | flatten(overrides)


def _fingerprint(paths: WorkspacePaths, config: Config) -> str:
    return data_fingerprint(config.data.path, config.data, paths.root)


def _marks(paths: WorkspacePaths) -> set[tuple[str, str]]:
    """Tags, either of which says that a version had this data. Early versions have only DVC's."""
    outputs = locked_stages(paths)["prepare"]["outs"]
    hashes = (own["md5"] for own in outputs if own["path"] == WorkspacePaths.prepared.as_posix())
    return {(CONTENT_TAG, labelled_content(paths)), *(("data.prepared.md5", own) for own in hashes)}


def _versions(paths: WorkspacePaths, config: Config) -> dict[str, tuple[str, dict[str, str]]]:
    """By alias: an address and its tags."""
    from capsight.tracking.registry import CANDIDATE, CHAMPION, address_of, find_version
    from capsight.tracking.store import open_store

    found: dict[str, tuple[str, dict[str, str]]] = {}
    if paths.store.is_still_to_be_made:
        return found
    with open_store(paths.store) as client:
        for alias in (CHAMPION, CANDIDATE):
            with suppress(CapsightError):
                version = find_version(client, f"models:/{config.registry.name}@{alias}")
                found[alias] = address_of(version), version.tags
    return found
