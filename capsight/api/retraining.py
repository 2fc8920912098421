"""Whether there is anything to retrain on, and whether now is the time."""

import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from capsight.api.runs import list_runs
from capsight.config.documents import flatten
from capsight.config.schema import Config
from capsight.config.stage_names import Stage
from capsight.data.fingerprints import data_fingerprint
from capsight.errors import CapsightError
from capsight.pipeline.checks import corrections_file
from capsight.pipeline.dvc.stage import locked_stages
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.provenance import CONTENT_TAG, labelled_content
from capsight.pipeline.runs.execution import executing
from capsight.pipeline.runs.folder import RunFolder
from capsight.pipeline.runs.submission import Snapshot, submit
from capsight.serving.version_folder import DIGEST_TAG
from capsight.tracking.lookup import CANDIDATE
from capsight.utils.files import file_digest, read_if_sound, write_json
from capsight.utils.locks import is_held
from capsight.utils.terminal import Report

FORMAT_VERSION = 2
"""Version 1 does not say whether the retraining ended, so its data is examined once more."""
_EXAMINED = WorkspacePaths.state / "examined.json"
_CHECK = "data-check"
_FIRST_PAUSE, _LONGEST_PAUSE = 15 * 60, 24 * 3600


def has_new_files(paths: WorkspacePaths, config: Config) -> bool:
    """Whether the data has changed since a retraining last ended well. No image is read.

    After a retraining that failed or was killed, it is true at once, and then after pauses that
    double, so that data that cannot be trained on does not keep the machine busy.
    """
    examined = _examined(paths)
    if examined.get("fingerprint") != _fingerprint(paths, config):
        return True
    if not (attempts := examined["unfinished"]) or is_held(paths.lock_file("retrain")):
        return False
    pause = min(_FIRST_PAUSE * (2 ** (attempts - 1) - 1), _LONGEST_PAUSE)
    return time.time() >= examined["began"] + pause


def begin_retraining(paths: WorkspacePaths, config: Config) -> bool:
    """Notes an attempt on today's data. Gives whether the attempt before it did not end well."""
    examined, fingerprint = _examined(paths), _fingerprint(paths, config)
    earlier = examined["unfinished"] if examined.get("fingerprint") == fingerprint else 0
    attempt = {"fingerprint": fingerprint, "unfinished": earlier + 1, "began": time.time()}
    write_json(paths.root / _EXAMINED, {"format_version": FORMAT_VERSION} | attempt)
    return bool(examined.get("unfinished"))


def end_retraining(paths: WorkspacePaths) -> None:
    write_json(paths.root / _EXAMINED, _examined(paths) | {"unfinished": 0})


def running_run(paths: WorkspacePaths) -> str | None:
    return next((run.name for run in list_runs(paths) if run.status == "running"), None)


def reason_not_to_retrain(
    snapshot: Snapshot, overrides: Mapping[str, Any], is_resumed: bool, report: Report
) -> str | None:
    """The caller sees to it that only one process asks at a time."""
    paths = snapshot.paths
    submission = replace(submit(snapshot, overrides), run=RunFolder(paths.work / _CHECK))
    try:
        # DVC's run cache then spares the real run these stages.
        with executing(submission, report) as execution:
            stages = list(execution.ask(report, "plan"))
            for stage in stages[: stages.index(Stage.PREPARE) + 1]:
                execution.ask(report, "reproduce", stage)
            now = _marks(submission.run.paths)
        versions = _versions(paths, submission.config)
    finally:
        shutil.rmtree(submission.run.folder, ignore_errors=True)
    # The candidate counts too, or a model that the gates refuse would be trained again and again.
    # But an attempt that was cut short may have registered it, and never had it judged.
    same = (
        f"{address} was trained on this very labelled data"
        for alias, (address, tags) in versions.items()
        if now & set(tags.items()) and not (is_resumed and alias == CANDIDATE)
    )
    return next(same, None)


def champion_as_start(
    paths: WorkspacePaths, config: Config, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The overrides, plus those that start from the champion, if there is one."""
    if not (champion := _versions(paths, config).get("champion")):
        return dict(overrides)
    start = {"start_from.path": champion[0], "start_from.sha256": champion[1][DIGEST_TAG]}
    # Otherwise, with no weights to download, the data would be split in another way.
    alike = {"data.find_similar": True} if config.finds_similar else {}
    return start | {"model.backbone.pretrained": False} | alike | flatten(overrides)


def _fingerprint(paths: WorkspacePaths, config: Config) -> str:
    corrections = corrections_file(paths, config.data)
    data = data_fingerprint(config.data.path, config.data, paths.root, strict=True)
    return data + (file_digest(corrections) if corrections else "")


def _examined(paths: WorkspacePaths) -> dict[str, Any]:
    keys = ("fingerprint", "unfinished", "began")
    return read_if_sound(paths.root / _EXAMINED, FORMAT_VERSION, *keys) or {}


def _marks(paths: WorkspacePaths) -> set[tuple[str, str]]:
    """Tags, either of which says that a version had this data. Early versions have only DVC's."""
    outputs = locked_stages(paths)[Stage.PREPARE]["outs"]
    hashes = (
        output["md5"] for output in outputs if output["path"] == WorkspacePaths.prepared.as_posix()
    )
    return {(CONTENT_TAG, labelled_content(paths)), *(("data.prepared.md5", md5) for md5 in hashes)}


def _versions(paths: WorkspacePaths, config: Config) -> dict[str, tuple[str, dict[str, str]]]:
    """The address and tags of the champion and the candidate, by alias."""
    from capsight.tracking.registry import CHAMPION, address_of, find_version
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
