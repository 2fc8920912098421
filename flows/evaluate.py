"""The evaluate flow: this workspace's tasks, on any models."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from prefect.runtime import flow_run

from capsight.api.workspace import Workspace
from capsight.config.loading import load_config
from capsight.flows.actions import described_flow, run_action
from capsight.flows.support import Retries, log, publish_summary, run_route
from capsight.pipeline.overrides import outputs_locked
from capsight.pipeline.paths import WorkspacePaths


@described_flow("evaluate", Workspace.evaluate, "out")
def evaluate_flow(
    models: Annotated[Sequence[str], "bundles or addresses; default: the candidate"] = (),
    retries: Retries = 3,
    **options: Any,
) -> dict[str, Any]:
    """Scores models, and keeps the results in an MLflow run."""
    from capsight.tracking.runs import log_evaluations
    from capsight.tracking.store import open_experiment

    paths = WorkspacePaths.find(Path())
    out = paths.state / "evaluations" / str(flow_run.id)
    config = load_config(paths.params, options.get("overrides"))
    with outputs_locked(paths, log):
        results = run_action(Workspace.evaluate, retries, models=models, out=out, **options)

    with open_experiment(paths.store, config.runtime.experiment) as (client, experiment_id):
        run_id = log_evaluations(client, experiment_id, results, out)
    route = run_route({"experiment_id": experiment_id, "run_id": run_id})
    publish_summary(
        paths, "evaluate", (out / "results.md").read_text("utf-8"), {"The results": route}
    )
    shutil.rmtree(out)
    return results
