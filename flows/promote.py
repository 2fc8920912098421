"""The promote flow."""

import json
from pathlib import Path
from typing import Any

from prefect import flow

from capsight.api.results import Promotion
from capsight.errors import CapsightError
from capsight.flows import events
from capsight.flows.support import (
    Retries,
    fail_on_user_error,
    publish_summary,
    result_of,
    run_route,
    run_task,
)
from capsight.pipeline.paths import WorkspacePaths
from capsight.reporting.markdown import table
from capsight.utils.subprocesses import Command


@flow(name="promote-flow", persist_result=False)
@fail_on_user_error
def promote_flow(
    model: str | None = None,
    dry_run: bool = False,
    force_reason: str | None = None,
    retries: Retries = 3,
) -> dict[str, Any]:
    """Makes a version the champion if the gates in params.yaml hold, and fails if they do not.

    Args:
        model: A registry address. By default, the candidate.
        dry_run: Judge it, and change nothing.
        force_reason: Promote it whatever its metrics, for this reason.
        retries: After a transient error, such as a server that is down.
    """
    paths, flags = WorkspacePaths.find(Path()), ["--dry-run"] if dry_run else []
    flags += [] if force_reason is None else ["--force", f"--reason={force_reason}"]
    flags += ["--", model] if model else []
    command = Command(["capsight", "promote", "--json", *flags], paths.root, has_result=True)
    outcome = json.loads(result_of(run_task("promote", command.run, retries)))
    result = Promotion(**outcome)
    gates = [[g["gate"], "passed" if g["passed"] else "FAILED", g["finding"]] for g in result.gates]
    _, name, version = result.model.split("/")
    routes = {result.model: f"/models/{name}/versions/{version}", "Its run": run_route(outcome)}
    publish_summary(paths, "promote", table([["gate", result.decision, ""], *gates]), routes)
    if result.refused:
        failed = "; ".join(f"{g['gate']}: {g['finding']}" for g in result.gates if not g["passed"])
        raise CapsightError(f"{result.model} is not promoted. {failed}")
    if not dry_run:
        events.emit(events.MODEL_PROMOTED, model=result.model)
    return outcome
