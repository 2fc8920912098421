"""A version's reference sample, and the record of each comparison with it."""

import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelInput, Metric, Param

from capsight.prediction.drift import REFERENCE_FILE, FeatureMatrix, load_reference, save_reference
from capsight.tracking.runs import downloaded, upload


def _folder(digest: str) -> str:
    """The sample's folder. It is named by the bundle, since a run may have several."""
    return f"reference/{digest[:16]}"


def keep_reference(
    client: MlflowClient, run_id: str, digest: str, compute: Callable[[], FeatureMatrix]
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if not client.list_artifacts(run_id, _folder(digest)):
            save_reference(Path(scratch, REFERENCE_FILE), compute())
            upload(client, run_id, Path(scratch), _folder(digest))


def stored_reference(client: MlflowClient, run_id: str, digest: str) -> FeatureMatrix | None:
    with downloaded(client, run_id, f"{_folder(digest)}/{REFERENCE_FILE}") as path:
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
