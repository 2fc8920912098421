"""Sends an event log to its MLflow run.

Whatever is in doubt after a fault is sent again: MLflow ignores a point that it has already, to
the same timestamp.
"""

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.tracking.context.default_context import DefaultRunContext

from capsight.tracking.address import StoreAddress
from capsight.tracking.event_log import EVENTS, SYSTEM, EventLog
from capsight.tracking.record import EVENT_LOG_TAG
from capsight.tracking.runs import ORIGIN_TAG, find_run
from capsight.tracking.store import open_experiment, open_store
from capsight.utils.locks import locked


def sync(
    event_log: EventLog, store: StoreAddress, is_known_store: bool = False, experiment: str = ""
) -> None:
    """Sends what is new.

    With `is_known_store`, the last run is not looked for again. A new run goes to `experiment`, or
    else to that of the latest attempt.
    """
    with locked(event_log.folder / "lock"):
        if is_known_store:
            with open_store(store) as client:
                _send(client, event_log, event_log.delivered()["run_id"])
            return
        attempts = [event for event in event_log.read()[0] if "experiment" in event]
        start, experiment = attempts[0], experiment or attempts[-1]["experiment"]
        with open_experiment(store, experiment) as (client, experiment_id):
            name = start["labels"].get("mlflow.runName")
            tags = DefaultRunContext().tags() | {"mlflow.source.name": "capsight"}
            run = find_run(client, EVENT_LOG_TAG, event_log.id) or client.create_run(
                experiment_id, start["time"], tags | {EVENT_LOG_TAG: event_log.id}, name
            )
            client.set_tag(run.info.run_id, ORIGIN_TAG, run.info.run_id)
            _send(client, event_log, run.info.run_id)


def _send(client: MlflowClient, event_log: EventLog, run_id: str) -> None:
    done = event_log.delivered()
    if done.get("run_id") != run_id:
        done = {}  # Another store, or a run that was deleted, gets everything.
    read = {file: event_log.read(file, done.get(file, 0)) for file in (EVENTS, SYSTEM)}
    events = [event for lines, _ in read.values() for event in lines]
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
