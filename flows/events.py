"""The events that prefect.yaml's triggers wait for. Prefect relates each to its run's work pool."""

from prefect.events import emit_event
from prefect.runtime import flow_run

DATA_CHANGED = "capsight.data.changed"
DRIFT_DETECTED = "capsight.drift.detected"
MODEL_RETRAINED = "capsight.model.retrained"
MODEL_PROMOTED = "capsight.model.promoted"


def emit(event: str, **payload: object) -> None:
    emit_event(event, {"prefect.resource.id": f"capsight.{flow_run.id}"}, payload=payload)
