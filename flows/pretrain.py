"""The pretrain flow: every stage of dvc.yaml, each as a task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefect import State, flow

from capsight.api.pipeline import Work, run_pipeline
from capsight.flows.support import (
    Retries,
    failing_plainly,
    log,
    publish_summary,
    run_route,
    run_task,
)
from capsight.workspace.paths import WorkspacePaths


@flow(name="pretrain-flow", persist_result=False)
@failing_plainly
def pretrain_flow(
    overrides: dict[str, Any] | None = None,
    retries: Retries = 3,
    run_tags: dict[str, str] | None = None,
) -> dict[str, Any]:
    """Captioned images in; an evaluated and registered backbone out.

    Args:
        overrides: Values for this run only, by their key in params.yaml: {"train.steps": 500}.
        retries: For each stage, after a transient error, such as a server that is down.
        run_tags: For the MLflow run, if one is started.
    """
    paths, states = WorkspacePaths.find(Path()), dict[str, State[Any]]()

    def as_task(stage: str, needs: Sequence[str], work: Work) -> None:
        states[stage] = run_task(stage, work, retries, [states[name] for name in needs])

    result = run_pipeline(paths, overrides or {}, run_tags or {}, log, as_task)
    publish_summary(paths, "pretrain", result.table, {"The run": run_route(result.as_json())})
    return result.as_json()
