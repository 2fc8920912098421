"""The pretrain flow: every stage of dvc.yaml, each as a task."""

from pathlib import Path
from typing import Any

from prefect import State, flow, get_run_logger
from prefect.states import Failed

from capsight.config.schema import Config
from capsight.errors import CapsightError
from capsight.files import read_json
from capsight.flows.stages import reproduce, stage_graph
from capsight.workspace import checks, layout
from capsight.workspace.environment import tracking_uri, without_credentials
from capsight.workspace.overrides import exclusive_run


@flow(name="pretrain-flow", persist_result=False)
def pretrain_flow(overrides: dict[str, Any] | None = None) -> dict[str, Any] | State[Any]:
    """Captioned images in; an evaluated and registered backbone out.

    Args:
        overrides: Values for this run only, by their key in params.yaml: {"train.steps": 500}.
    """
    try:
        root = layout.find_workspace()
        with exclusive_run(root, overrides or {}, get_run_logger().info) as config:
            checks.check_source(root, config)
            checks.check_training_and_evaluation(root, config)
            _run_stages(root)
            return _results(root, config)
    except CapsightError as error:
        return Failed(message=str(error))


def _run_stages(root: Path) -> None:
    states: dict[str, State[Any]] = {}
    for stage, needs in stage_graph(root).items():
        force = stage == "register" and _registered_elsewhere(root)
        named = reproduce.with_options(name=stage, task_run_name=stage)
        upstream: list[Any] = [states[name] for name in needs]
        states[stage] = named(root, stage, force, wait_for=upstream, return_state=True)
        if not states[stage].is_completed():
            raise CapsightError(f"Stage {stage} failed: {states[stage].message}")


def _registered_elsewhere(root: Path) -> bool:
    """DVC cannot see that the registry is another one, or was deleted."""
    if not (root / layout.RECEIPT).exists():
        return False
    store = without_credentials(tracking_uri(root))
    deleted = store.startswith("sqlite:///") and not Path(store.removeprefix("sqlite:///")).exists()
    return deleted or read_json(root / layout.RECEIPT)["store"] != store


def _results(root: Path, config: Config) -> dict[str, Any]:
    return {
        **read_json(root / layout.RECEIPT),
        "pretrain": read_json(root / layout.PRETRAIN_METRICS),
        "evaluate": {task: read_json(root / layout.task_metrics(task)) for task in config.evaluate},
    }
