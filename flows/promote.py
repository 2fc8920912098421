"""The promote flow."""

from pathlib import Path
from typing import Any

from capsight.api.results import Promotion
from capsight.api.workspace import Workspace
from capsight.errors import CapsightError
from capsight.flows import events
from capsight.flows.actions import described_flow, run_action
from capsight.flows.support import (
    Retries,
    publish_summary,
    run_route,
)
from capsight.pipeline.paths import WorkspacePaths
from capsight.reporting.markdown import table


@described_flow("promote", Workspace.promote)
def promote_flow(retries: Retries = 3, **options: Any) -> dict[str, Any]:
    """Makes a version the champion if the gates in params.yaml hold, and fails if they do not."""
    paths, outcome = WorkspacePaths.find(Path()), run_action(Workspace.promote, retries, **options)
    result = Promotion(**outcome)
    gates = [[g["gate"], "passed" if g["passed"] else "FAILED", g["finding"]] for g in result.gates]
    _, name, version = result.model.split("/")
    routes = {result.model: f"/models/{name}/versions/{version}", "Its run": run_route(outcome)}
    publish_summary(paths, "promote", table([["gate", result.decision, ""], *gates]), routes)
    if result.refused:
        failed = "; ".join(f"{g['gate']}: {g['finding']}" for g in result.gates if not g["passed"])
        raise CapsightError(f"{result.model} is not promoted. {failed}")
    if not options.get("dry_run"):
        events.emit(events.MODEL_PROMOTED, model=result.model)
    return outcome
