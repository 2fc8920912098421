"""From a spool to its MLflow run.

Whatever is in doubt after a fault is sent again: MLflow ignores a point that it has already, to
the same timestamp.
"""

import shutil
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.tracking.context.default_context import DefaultRunContext

from capsight.errors import MAY_PASS, CapsightError
from capsight.tracking.event_log import EVENTS, SYSTEM, EventLog
from capsight.tracking.record import EVENT_LOG_TAG
from capsight.tracking.runs import ORIGIN_TAG, find_run
from capsight.tracking.store import open_experiment
from capsight.utils.terminal import report
from capsight.workspace.run_state import all_states


def deliver(event_log: EventLog, is_known_store: bool = False) -> None:
    """With `is_known_store`, the run that was last delivered to is not looked for again."""
    with FileLock(event_log.folder / "lock"):
        if is_known_store:
            _send(MlflowClient(), event_log, event_log.delivered()["run_id"])
            return
        start = next(event for event in event_log.read()[0] if "experiment" in event)
        with open_experiment(start["experiment"]) as (client, experiment):
            name = start["labels"].get("mlflow.runName")
            tags = DefaultRunContext().tags() | {"mlflow.source.name": "capsight"}
            run = find_run(client, EVENT_LOG_TAG, event_log.id) or client.create_run(
                experiment, start["time"], tags | {EVENT_LOG_TAG: event_log.id}, name
            )
            client.set_tag(run.info.run_id, ORIGIN_TAG, run.info.run_id)
            _send(client, event_log, run.info.run_id)


def _send(client: MlflowClient, event_log: EventLog, run_id: str) -> None:
    done = event_log.delivered()
    if done.get("run_id") != run_id:
        done = {}  # Another store, or a run that was deleted, gets everything.
    read = {file: event_log.read(file, done.get(file, 0)) for file in (EVENTS, SYSTEM)}
    events = [event for own, _ in read.values() for event in own]
    tags = {k: v for e in events for k, v in (e.get("tags", {}) | e.get("labels", {})).items()}
    client.log_batch(
        run_id,
        [
            Metric(k, v, e["time"], e["step"])
            for e in events
            for k, v in e.get("metrics", {}).items()
        ],
        [Param(*item) for event in events for item in event.get("parameters", {}).items()],
        [RunTag(*item) for item in tags.items()],
    )
    if last := next((event for event in reversed(events) if "status" in event), None):
        if last["status"] == "RUNNING":
            client.update_run(run_id, "RUNNING")
        else:
            client.set_terminated(run_id, last["status"], last["time"])
    event_log.mark_delivered(run_id, {file: end for file, (_, end) in read.items()})


def deliver_waiting(home: Path, needed: str | None) -> None:
    """What any run in this workspace could not send at the time. Only one of them must arrive."""
    for state in all_states(home):
        if state.event_log.exists() and (event_log := EventLog(state.event_log)).is_waiting():
            try:
                deliver(event_log)
            except CapsightError as error:
                if event_log.id == needed or MAY_PASS in str(error):
                    raise
                report(f"warning: {event_log.folder} was not delivered. {error}")
                continue
        if state.is_retired:
            shutil.rmtree(state.folder, ignore_errors=True)
