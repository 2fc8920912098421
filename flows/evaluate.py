"""The evaluate flow: this workspace's tasks, on any models."""

import json
import shutil
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from capsight.flows.support import (
    Retries,
    fail_on_user_error,
    log,
    publish_summary,
    result_of,
    run_route,
    run_task,
    set_flags,
)
from capsight.pipeline.overrides import current_config, outputs_locked
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.subprocesses import Command


@flow(name="evaluate-flow", persist_result=False)
@fail_on_user_error
def evaluate_flow(
    models: list[str] | None = None,
    tasks: list[str] | None = None,
    overrides: dict[str, Any] | None = None,
    retries: Retries = 3,
) -> dict[str, Any]:
    """Scores models, and keeps the results in an MLflow run of their own.

    Args:
        models: Bundle folders or registry addresses. By default, the candidate.
        tasks: Names under `evaluate` in params.yaml. By default, all.
        overrides: Values for this run only, by their key in params.yaml.
        retries: After a transient error, such as a server that is down.
    """
    from capsight.tracking.runs import log_evaluations
    from capsight.tracking.store import open_experiment

    paths = WorkspacePaths.find(Path())
    out = paths.state / "evaluations" / str(flow_run.id)
    config = current_config(paths, overrides)
    with outputs_locked(paths, log):
        flags = ["--json", f"--out={out}", *(f"--task={task}" for task in tasks or ())]
        flags += set_flags(overrides)
        models = models or [f"models:/{config.registry.name}@candidate"]
        command = Command(
            ["capsight", "evaluate", *flags, "--", *models], paths.root, has_result=True
        )
        results = json.loads(result_of(run_task("evaluate", command.run, retries)))
    with open_experiment(paths.store, config.runtime.experiment) as (client, experiment_id):
        run_id = log_evaluations(client, experiment_id, results, out)
    route = run_route({"experiment_id": experiment_id, "run_id": run_id})
    publish_summary(
        paths, "evaluate", (out / "results.md").read_text("utf-8"), {"The results": route}
    )
    shutil.rmtree(out)
    return results
