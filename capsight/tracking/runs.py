"""One MLflow run per trained model."""

import json
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, Metric, Param, Run

from capsight.tracking.faults import uploading
from capsight.tracking.record import EVENT_LOG_TAG, TrainingRecord
from capsight.tracking.store import every

ORIGIN_TAG = "capsight.first_run_id"
_REPLAY_TAG = "capsight.replay_of"
_EXPERIMENTS_AT_A_TIME = 500


def _log_points(client: MlflowClient, run: Run, points: Iterable[tuple[str, int, float]]) -> None:
    """Logs points at the run's own time, so that MLflow ignores those that are sent again."""
    when = run.info.start_time
    client.log_batch(run.info.run_id, [Metric(k, value, when, step) for k, step, value in points])


def search_runs(client: MlflowClient, wanted: str, most: int = 1000) -> list[Run]:
    """Finds runs in every experiment, the newest first."""
    ids = [experiment.experiment_id for experiment in every(client.search_experiments)]
    found = list[Run]()
    for start in range(0, len(ids), _EXPERIMENTS_AT_A_TIME):
        found += client.search_runs(
            ids[start : start + _EXPERIMENTS_AT_A_TIME], wanted, max_results=most
        )
    return sorted(found, key=lambda run: -run.info.start_time)[:most]


def find_run(client: MlflowClient, tag: str, hexadecimal: str) -> Run | None:
    return next(iter(search_runs(client, f"tags.`{tag}` = '{int(hexadecimal, 16):032x}'", 1)), None)


def find_or_replay_run(client: MlflowClient, experiment_id: str, record: TrainingRecord) -> Run:
    """The record's run. A store that lacks it, as after `dvc pull`, gets it from the record."""
    event_log = record.tags.get(EVENT_LOG_TAG)
    live = find_run(client, EVENT_LOG_TAG, event_log) if event_log else None
    if found := live or find_run(client, ORIGIN_TAG, record.run_id):
        return found
    tags = {key: value for key, value in record.tags.items() if key != EVENT_LOG_TAG}
    run = find_run(client, _REPLAY_TAG, record.run_id) or client.create_run(
        experiment_id, tags=tags | {_REPLAY_TAG: record.run_id}
    )
    run_id = run.info.run_id
    client.log_batch(run_id, params=[Param(*item) for item in record.parameters.items()])
    _log_points(client, run, record.points())
    client.set_terminated(run_id)
    # Last, so that an interrupted replay is not taken for a whole one.
    client.set_tag(run_id, ORIGIN_TAG, record.run_id)
    return client.get_run(run_id)


def log_scores(
    client: MlflowClient,
    run: Run,
    model_id: str | None,
    scores: Mapping[str, Mapping[str, float]],
    datasets: Mapping[str, Dataset],
) -> None:
    """Logs scores by task, each linked to the logged model and to the data that gave it."""
    step, now, points = int(run.data.params["train.steps"]), int(time.time() * 1000), []
    linked = (client.get_logged_model(model_id).metrics or ()) if model_id else ()
    known = {
        (point.key, point.dataset_digest): point.value
        for point in sorted(linked, key=lambda m: m.timestamp)
    }
    for task, metrics in scores.items():
        data = datasets[task]
        for name, value in metrics.items():
            key = f"eval/{task}/{name}"
            if run.data.metrics.get(key) != value:
                points.append(Metric(key, value, now, step, model_id, data.name, data.digest))
            elif model_id and known.get((key, data.digest)) != value:
                # At the time of the run's own point, which MLflow then does not repeat.
                when = max(
                    point.timestamp for point in client.get_metric_history(run.info.run_id, key)
                )
                points.append(Metric(key, value, when, step, model_id, data.name, data.digest))
    client.log_batch(run.info.run_id, points)


def upload(client: MlflowClient, run_id: str, folder: Path, place: str | None = None) -> None:
    with uploading(f"The artifact {place or folder.name}"):
        client.log_artifacts(run_id, str(folder), place)


@contextmanager
def uploaded(client: MlflowClient, run_id: str, place: str) -> Iterator[Path]:
    """Yields a temporary path to write, which then becomes that file of the run."""
    folder, _, name = place.rpartition("/")
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch, name)
        upload(client, run_id, Path(scratch), folder)


@contextmanager
def downloaded(client: MlflowClient, run_id: str | None, place: str) -> Iterator[Path | None]:
    """A temporary copy of one of a run's files, or None if the run has no such file."""
    listed = client.list_artifacts(run_id, place.rpartition("/")[0]) if run_id else []
    with tempfile.TemporaryDirectory() as scratch:
        is_there = run_id and any(file.path == place for file in listed)
        yield Path(client.download_artifacts(str(run_id), place, scratch)) if is_there else None


def log_evaluations(
    client: MlflowClient,
    experiment_id: str,
    results: Mapping[str, Mapping[str, Mapping[str, float]]],
    details: Path,
) -> str:
    """Logs scores in a new run, since a model's run holds those that it was registered with.

    The step is the model's place in the parameter `models`.
    """
    run = client.create_run(experiment_id, run_name="evaluation")
    run_id = run.info.run_id
    client.log_param(run_id, "models", json.dumps(list(results)))
    for place, tasks in enumerate(results.values()):
        scores = [
            (f"eval/{t}/{k}", place, v) for t, metrics in tasks.items() for k, v in metrics.items()
        ]
        _log_points(client, run, scores)
    upload(client, run_id, details)
    client.set_terminated(run_id)
    return run_id
