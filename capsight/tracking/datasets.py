"""A run's data as MLflow's datasets, which its UI filters and groups by."""

import json
from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Run

from capsight.config.sections.data import is_url

TRAINING, EVALUATION = "training", "evaluation"
_CONTEXT, _LONGEST_NAME = "mlflow.data.context", 500


def dataset(
    place: str, digest: str, part: str = "", profile: Mapping[str, Any] | None = None
) -> Dataset:
    """`digest` is DVC's, where it has one."""
    name = (f"{place} ({part})" if part else place)[-_LONGEST_NAME:]
    kind, source = ("http", {"url": place}) if is_url(place) else ("local", {"uri": place})
    described = json.dumps(profile) if profile else None
    return Dataset(name, digest.removesuffix(".dir"), kind, json.dumps(source), profile=described)


def log_datasets(
    client: MlflowClient, run: Run, trained_on: Dataset, scored_on: Mapping[str, Dataset]
) -> None:
    roles = [(trained_on, TRAINING), *((data, EVALUATION) for data in scored_on.values())]
    inputs = [DatasetInput(data, [InputTag(_CONTEXT, role)]) for data, role in roles]
    client.log_inputs(run.info.run_id, inputs)


def training_profile(run: Run) -> dict[str, Any]:
    """The counts of what it was trained on. The first release logged none."""
    for logged in run.inputs.dataset_inputs if run.inputs else ():
        if any((tag.key, tag.value) == (_CONTEXT, TRAINING) for tag in logged.tags):
            return json.loads(logged.dataset.profile or "{}")
    return {}
