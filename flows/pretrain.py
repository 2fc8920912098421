"""The pretrain flow: every stage of dvc.yaml, each as a task."""

import json
from pathlib import Path
from typing import Annotated, Any

from prefect import State, flow, get_run_logger
from prefect.states import Failed
from pydantic import Field

from capsight.config.schema import Config
from capsight.errors import CapsightError
from capsight.flows.commands import run_command
from capsight.flows.summaries import publish_summary, run_route
from capsight.reporting.headlines import markdown_table
from capsight.utils.files import read_json
from capsight.workspace import checks
from capsight.workspace import paths as layout
from capsight.workspace.dvc.graph import stage_graph
from capsight.workspace.environment import RUN_TAGS, tracking_uri, without_credentials
from capsight.workspace.overrides import exclusive_run

Retries = Annotated[int, Field(ge=0, le=5)]


@flow(name="pretrain-flow", persist_result=False)
def pretrain_flow(
    overrides: dict[str, Any] | None = None,
    retries: Retries = 3,
    run_tags: dict[str, str] | None = None,
) -> dict[str, Any] | State[Any]:
    """Captioned images in; an evaluated and registered backbone out.

    Args:
        overrides: Values for this run only, by their key in params.yaml: {"train.steps": 500}.
        retries: For each stage, after a fault that may pass, such as a server that is down.
        run_tags: For the MLflow run, if one is started.
    """
    try:
        root = layout.find_workspace()
        with exclusive_run(root, overrides or {}, get_run_logger().info) as config:
            checks.check_source(root, config)
            checks.check_training_and_evaluation(root, config)
            _run_stages(root, retries, {RUN_TAGS: json.dumps(run_tags or {})})
            results = _results(root, config)
    except CapsightError as error:
        return Failed(message=str(error))
    scores = markdown_table({f"version {results['version']}": results["evaluate"]})
    publish_summary(root, "pretrain", scores, {"The run": run_route(results)})
    return results


def _run_stages(root: Path, retries: int, environment: dict[str, str]) -> None:
    states: dict[str, State[Any]] = {}
    for stage, needs in stage_graph(root).items():
        force = ["--force"] if stage == "register" and _must_register(root) else []
        repro, after = ["dvc", "repro", "--single-item", *force, stage], [states[n] for n in needs]
        try:
            states[stage] = run_command(
                stage, root, repro, retries, after=after, environment=environment
            )
        except CapsightError as error:
            raise CapsightError(f"Stage {stage} failed: {error}") from error


def _must_register(root: Path) -> bool:
    """DVC cannot see that the registry is another one, or was deleted."""
    if not (root / layout.RECEIPT).exists():
        return True
    store = without_credentials(tracking_uri(root))
    deleted = store.startswith("sqlite:///") and not Path(store.removeprefix("sqlite:///")).exists()
    return deleted or read_json(root / layout.RECEIPT)["store"] != store


def _results(root: Path, config: Config) -> dict[str, Any]:
    return {
        **read_json(root / layout.RECEIPT),
        "pretrain": read_json(root / layout.PRETRAIN_METRICS),
        "evaluate": {task: read_json(root / layout.task_metrics(task)) for task in config.evaluate},
    }
