"""A sweep's parent run, which also remembers which trials are finished."""

import json
import re
from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from capsight.errors import CapsightError
from capsight.tracking.faults import uploading
from capsight.tracking.runs import search_runs

SWEEP_TAG, SETTING_TAG = "sweep", "sweep.setting"
_PARENT_TAG, _IS_PARENT, _TRIAL = "mlflow.parentRunId", "sweep.parent", "trial."
_MODEL_TAG = "sweep.model"


def _find(client: MlflowClient, name: str, model: str | None) -> Run | None:
    """Projects that share a server may each have a sweep of that name."""
    is_a_name = re.fullmatch(r"[\w-]+", name)
    parents = search_runs(client, f"tags.`{_IS_PARENT}` = '{name}'") if is_a_name else []
    return next((run for run in parents if not model or model in _models_of(run, model)), None)


def _models_of(parent: Run, otherwise: str) -> set[str]:
    """The first release named the registered model in a sweep's trials only."""
    if _MODEL_TAG in parent.data.tags:
        return {parent.data.tags[_MODEL_TAG]}
    return {trial["registry"] for trial in _trials(parent) if "registry" in trial} or {otherwise}


def _trials(parent: Run) -> list[dict[str, Any]]:
    return [json.loads(v) for k, v in parent.data.tags.items() if k.startswith(_TRIAL)]


def trial_runs(client: MlflowClient, name: str, model: str | None) -> list[Run]:
    """The runs of a sweep's finished trials, in the order in which they ran."""
    if (parent := _find(client, name, model) or _find(client, name, None)) is None:
        raise CapsightError(f"No sweep named {name} has run here. Check the name.")
    runs = map(client.get_run, {trial["run_id"] for trial in _trials(parent) if "run_id" in trial})
    return sorted(
        (r for r in runs if r.info.lifecycle_stage == "active"), key=lambda r: r.info.start_time
    )


class SweepRun:
    def __init__(
        self, client: MlflowClient, experiment_id: str, name: str, model: str, plan: Any
    ) -> None:
        self._client, self._name = client, name
        run = _find(client, name, model) or client.create_run(
            experiment_id, None, {_IS_PARENT: name, _MODEL_TAG: model}, name
        )
        self.run_id, self.experiment_id = run.info.run_id, run.info.experiment_id
        client.update_run(self.run_id, status="RUNNING")
        with uploading("The sweep's plan"):
            client.log_dict(self.run_id, plan, "sweep.json")

    def tags(self, setting: str, name: str) -> dict[str, str]:
        placing = {SWEEP_TAG: self._name, SETTING_TAG: setting}
        return {_PARENT_TAG: self.run_id, "mlflow.runName": name[:250], **placing}

    def finished(self, key: str) -> dict[str, Any] | None:
        trial = json.loads(self._client.get_run(self.run_id).data.tags.get(_TRIAL + key, "{}"))
        if "pruned" in trial or (
            "run_id" in trial
            and self._client.get_run(trial["run_id"]).info.lifecycle_stage == "active"
        ):
            return trial
        return None

    def record(self, key: str, outcome: Mapping[str, Any], tags: Mapping[str, str]) -> None:
        # Again, since DVC may have answered with a model that was trained before the sweep.
        for name, value in tags.items() if "run_id" in outcome else ():
            self._client.set_tag(outcome["run_id"], name, value)
        self._client.set_tag(self.run_id, _TRIAL + key, json.dumps(outcome))

    def metric(self, run_id: str, name: str) -> float | None:
        return self._client.get_run(run_id).data.metrics.get(name)

    def curve(self, run_id: str, name: str) -> list[tuple[int, float]]:
        return sorted(
            (point.step, point.value) for point in self._client.get_metric_history(run_id, name)
        )

    def end(self, status: str) -> None:
        self._client.set_terminated(self.run_id, status)
