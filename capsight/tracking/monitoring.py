"""A version's reference sample, and the record of each comparison with it."""

import posixpath
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelInput, Metric, Param

from capsight.prediction.drift import REFERENCE_FILE, load_reference, save_reference
from capsight.tracking.runs import downloaded, upload, uploaded
from capsight.utils.vectors import Vectors


def _place(digest: str) -> str:
    """The sample's path. It is named by the bundle, since a run may have several."""
    return f"reference/{digest[:16]}/{REFERENCE_FILE}"


def keep_reference(
    client: MlflowClient, run_id: str, digest: str, compute: Callable[[], Vectors]
) -> None:
    if not client.list_artifacts(run_id, posixpath.dirname(_place(digest))):
        with uploaded(client, run_id, _place(digest)) as path:
            save_reference(path, compute())


def stored_reference(client: MlflowClient, run_id: str, digest: str) -> Vectors | None:
    with downloaded(client, run_id, _place(digest)) as path:
        return load_reference(path) if path else None


def log_drift(
    client: MlflowClient,
    experiment_id: str,
    parameters: Mapping[str, str],
    metrics: Mapping[str, float],
    model_id: str | None,
    data: Dataset,
    pages: Path,
) -> str:
    run_id = client.create_run(experiment_id, run_name="monitoring").info.run_id
    images = DatasetInput(data, [InputTag("mlflow.data.context", "monitoring")])
    client.log_inputs(run_id, [images], [LoggedModelInput(model_id)] if model_id else None)
    # Not the model's own metrics: each night's would add columns to the page of models.
    points = [
        Metric(f"drift/{k}", value, int(time.time() * 1000), 0) for k, value in metrics.items()
    ]
    client.log_batch(run_id, points, [Param(*item) for item in parameters.items()])
    upload(client, run_id, pages)
    client.set_terminated(run_id)
    return run_id
