"""A sweep's parent run, which also remembers which trials are finished."""

import json
from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from capsight.errors import CapsightError
from capsight.tracking.runs import search_runs

SWEEP_TAG, SETTING_TAG = "sweep", "sweep.setting"
_PARENT_TAG, _IS_PARENT, _TRIAL = "mlflow.parentRunId", "sweep.parent", "trial."


def _find(client: MlflowClient, name: str) -> Run | None:
    parents = search_runs(client, f"tags.`{_IS_PARENT}` != ''")
    return next((run for run in parents if run.data.tags[_IS_PARENT] == name), None)


def trial_runs(client: MlflowClient, name: str) -> list[Run]:
    """The finished ones, in the order in which they ran."""
    if (parent := _find(client, name)) is None:
        raise CapsightError(f"No sweep named {name} has run here. Check the name.")
    trials = [json.loads(v) for k, v in parent.data.tags.items() if k.startswith(_TRIAL)]
    runs = map(client.get_run, {trial["run_id"] for trial in trials if "run_id" in trial})
    return sorted(
        (r for r in runs if r.info.lifecycle_stage == "active"), key=lambda r: r.info.start_time
    )


class SweepRun:
    def __init__(self, client: MlflowClient, experiment_id: str, name: str, plan: Any) -> None:
        self._client, self._name = client, name
        run = _find(client, name) or client.create_run(
            experiment_id, None, {_IS_PARENT: name}, name
        )
        self.run_id, self.experiment_id = run.info.run_id, run.info.experiment_id
        client.update_run(self.run_id, status="RUNNING")
        client.log_dict(self.run_id, plan, "sweep.json")

    def tags(self, setting: str, name: str) -> dict[str, str]:
        own = {SWEEP_TAG: self._name, SETTING_TAG: setting}
        return {_PARENT_TAG: self.run_id, "mlflow.runName": name[:250], **own}

    def finished(self, key: str) -> dict[str, Any] | None:
        trial = json.loads(self._client.get_run(self.run_id).data.tags.get(_TRIAL + key, "{}"))
        if (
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

    def end(self, status: str) -> None:
        self._client.set_terminated(self.run_id, status)
