"""One MLflow run per trained model."""

import json
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run

from capsight.tracking.record import EVENT_LOG_TAG, TrainingRecord

ORIGIN_TAG = "capsight.first_run_id"


def _log_points(
    client: MlflowClient, run_id: str, points: Iterable[tuple[str, int, float]]
) -> None:
    now = int(time.time() * 1000)
    client.log_batch(run_id, [Metric(name, value, now, step) for name, step, value in points])


def search_runs(client: MlflowClient, wanted: str, most: int = 1000) -> list[Run]:
    """In every experiment, the newest first."""
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(experiments, wanted, max_results=most)


def find_run(client: MlflowClient, tag: str, hexadecimal: str) -> Run | None:
    return next(iter(search_runs(client, f"tags.`{tag}` = '{int(hexadecimal, 16):032x}'", 1)), None)


def find_or_replay_run(client: MlflowClient, experiment_id: str, record: TrainingRecord) -> Run:
    """The record's run. A store that lacks it, as after `dvc pull`, gets it from the record."""
    own = (
        find_run(client, EVENT_LOG_TAG, record.tags[EVENT_LOG_TAG])
        if EVENT_LOG_TAG in record.tags
        else None
    )
    if found := own or find_run(client, ORIGIN_TAG, record.run_id):
        return found
    tags = {key: value for key, value in record.tags.items() if key != EVENT_LOG_TAG}
    run_id = client.create_run(experiment_id, tags=tags).info.run_id
    client.log_batch(run_id, params=[Param(*item) for item in record.parameters.items()])
    _log_points(client, run_id, record.points())
    client.set_terminated(run_id)
    # Last, so that an interrupted replay is not taken for a whole one.
    client.set_tag(run_id, ORIGIN_TAG, record.run_id)
    return client.get_run(run_id)


def log_evaluation(
    client: MlflowClient, run: Run, metrics: Mapping[str, float], settings: Mapping[str, str]
) -> None:
    """Settings are tags, because a model may be evaluated again and parameters cannot change."""
    step = int(run.data.params["train.steps"])
    changed = [(name, step, v) for name, v in metrics.items() if run.data.metrics.get(name) != v]
    _log_points(client, run.info.run_id, changed)
    for key, value in settings.items():
        client.set_tag(run.info.run_id, key, value)


def log_evaluations(
    client: MlflowClient,
    experiment_id: str,
    results: Mapping[str, Mapping[str, Mapping[str, float]]],
    details: Path,
) -> str:
    """In a run of their own, since the models' runs hold the scores that they were registered with.

    The step is the model's place in the parameter `models`.
    """
    run_id = client.create_run(experiment_id, run_name="evaluation").info.run_id
    client.log_param(run_id, "models", json.dumps(list(results)))
    for place, tasks in enumerate(results.values()):
        scores = [(f"eval/{t}/{k}", place, v) for t, own in tasks.items() for k, v in own.items()]
        _log_points(client, run_id, scores)
    client.log_artifacts(run_id, str(details))
    client.set_terminated(run_id)
    return run_id
