"""The watch and retrain flows: from new data to a candidate, with nobody at hand."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from prefect import State
from prefect.states import Completed

from capsight.api.parameters import RunOverrides
from capsight.api.retraining import (
    begin_retraining,
    champion_as_start,
    end_retraining,
    has_new_files,
    reason_not_to_retrain,
    running_run,
)
from capsight.config.loading import load_config
from capsight.flows import events
from capsight.flows.actions import described_flow
from capsight.flows.deployed import announce
from capsight.flows.pretrain import pretrain_flow
from capsight.flows.support import Retries, log, result_of, run_task
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.runs.submission import Snapshot
from capsight.utils.locks import LockHeldError, locked


@described_flow("watch")
def watch_flow() -> bool:
    """Emits capsight.data.changed if data.path has changed since a retraining last ended well."""
    paths = WorkspacePaths.find(Path())
    if has_changed := has_new_files(paths, load_config(paths.params)):
        events.emit(events.DATA_CHANGED)
    log("The data has changed." if has_changed else "The data is as it was.")
    return has_changed


@described_flow("retrain")
def retrain_flow(
    from_champion: Annotated[bool, "start from the champion's weights"] = False,
    overrides: RunOverrides = None,
    retries: Retries = 3,
) -> dict[str, Any] | State[Any]:
    """Runs the pretrain flow if the labelled data is new and no run is under way."""
    paths, changes = WorkspacePaths.find(Path()), overrides or {}
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(paths.lock_file("retrain"), 0))
        except LockHeldError:
            return _skipped("another retraining is running")
        if busy := running_run(paths):
            return _skipped(f"{busy} is running")
        snapshot = Snapshot.of(paths)
        is_resumed = begin_retraining(paths, snapshot.config)
        asked = run_task(
            "check",
            lambda report: reason_not_to_retrain(snapshot, changes, is_resumed, report),
            retries,
        )
        if reason := result_of(asked):
            end_retraining(paths)
            return _skipped(reason)
        if from_champion:
            changes = champion_as_start(paths, snapshot.config, changes)
        result = result_of(pretrain_flow(changes, retries, return_state=True))
        events.emit(events.MODEL_RETRAINED, model=str(result["model"]))
        end_retraining(paths)
    announce("registered", f"{result['model']} is the candidate")
    return result


def _skipped(reason: str) -> State[Any]:
    announce("skipped", reason)
    return Completed(name="Skipped", message=f"Nothing was trained: {reason}.")
