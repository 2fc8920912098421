"""One MLflow run per trained model."""

import json
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run

from capsight.tracking.record import EVENT_LOG_TAG, TrainingRecord

ORIGIN_TAG = "capsight.first_run_id"


class RunLogger:
    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self._client, self._run_id = client, run_id

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.log_points((name, step, value) for name, value in metrics.items())

    def log_points(self, points: Iterable[tuple[str, int, float]]) -> None:
        now = int(time.time() * 1000)
        batch = [Metric(name, value, now, step) for name, step, value in points]
        self._client.log_batch(self._run_id, metrics=batch)


def find_run(client: MlflowClient, tag: str, hexadecimal: str) -> Run | None:
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    wanted = f"tags.`{tag}` = '{int(hexadecimal, 16):032x}'"
    return next(iter(client.search_runs(experiments, wanted, max_results=1)), None)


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
    _log_parameters(client, run_id, record)
    RunLogger(client, run_id).log_points(record.points())
    client.set_terminated(run_id)
    # Last, so that an interrupted replay is not taken for a whole one.
    client.set_tag(run_id, ORIGIN_TAG, record.run_id)
    return client.get_run(run_id)


def log_evaluation(
    client: MlflowClient, run: Run, metrics: Mapping[str, float], settings: Mapping[str, str]
) -> None:
    """Settings are tags, because a model may be evaluated again and parameters cannot change."""
    changed = {name: v for name, v in metrics.items() if run.data.metrics.get(name) != v}
    RunLogger(client, run.info.run_id).log(int(run.data.params["train.steps"]), changed)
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
        scores = {f"eval/{task}/{k}": v for task, own in tasks.items() for k, v in own.items()}
        RunLogger(client, run_id).log(place, scores)
    client.log_artifacts(run_id, str(details))
    client.set_terminated(run_id)
    return run_id


def _log_parameters(client: MlflowClient, run_id: str, record: TrainingRecord) -> None:
    client.log_batch(run_id, params=[Param(*item) for item in record.parameters.items()])
