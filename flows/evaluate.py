"""The evaluate flow: this workspace's tasks, on any models."""

import json
import shutil
from typing import Any

from prefect import State, flow, get_run_logger
from prefect.runtime import flow_run
from prefect.states import Failed

from capsight.errors import CapsightError
from capsight.flows.commands import run_command
from capsight.flows.pretrain import Retries
from capsight.flows.summaries import publish_summary, run_route
from capsight.reporting.headlines import markdown_table
from capsight.tracking.runs import log_evaluations
from capsight.tracking.store import open_experiment
from capsight.workspace import paths as layout
from capsight.workspace.overrides import exclusive_run


@flow(name="evaluate-flow", persist_result=False)
def evaluate_flow(
    models: list[str] | None = None,
    tasks: list[str] | None = None,
    overrides: dict[str, Any] | None = None,
    retries: Retries = 3,
) -> dict[str, Any] | State[Any]:
    """Scores models, and keeps the results in an MLflow run of their own.

    Args:
        models: Bundle folders or registry addresses. By default, the candidate.
        tasks: Names under `evaluate` in params.yaml. By default, all.
        overrides: Values for this run only, by their key in params.yaml.
        retries: After a fault that may pass, such as a server that is down.
    """
    try:
        root = layout.find_workspace()
        out = root / layout.STATE / "evaluations" / str(flow_run.id)
        with exclusive_run(root, overrides or {}, get_run_logger().info) as config:
            flags = ["--json", f"--out={out}", *(f"--task={task}" for task in tasks or ())]
            models = models or [f"models:/{config.registry.name}@candidate"]
            command = ["capsight", "evaluate", *flags, "--", *models]
            results = json.loads(
                run_command("evaluate", root, command, retries, has_result=True).result()
            )
        with open_experiment(config.runtime.experiment) as (client, experiment_id):
            run_id = log_evaluations(client, experiment_id, results, out)
        shutil.rmtree(out)
    except CapsightError as error:
        return Failed(message=str(error))
    route = run_route({"experiment_id": experiment_id, "run_id": run_id})
    publish_summary(root, "evaluate", markdown_table(results), {"The results": route})
    return results
