"""The promote flow."""

import json
from typing import Any

from prefect import State, flow
from prefect.states import Failed

from capsight.errors import CapsightError
from capsight.flows.commands import run_command
from capsight.flows.pretrain import Retries
from capsight.flows.summaries import publish_summary, run_route, version_route
from capsight.reporting.markdown import table
from capsight.workspace import paths as layout


@flow(name="promote-flow", persist_result=False)
def promote_flow(
    model: str | None = None,
    dry_run: bool = False,
    force_reason: str | None = None,
    retries: Retries = 3,
) -> dict[str, Any] | State[Any]:
    """Makes a version the champion if the gates in params.yaml hold, and fails if they do not.

    Args:
        model: A registry address. By default, the candidate.
        dry_run: Judge it, and change nothing.
        force_reason: Promote it whatever its metrics, for this reason.
        retries: After a fault that may pass, such as a server that is down.
    """
    flags = ["--dry-run"] if dry_run else []
    flags += [] if force_reason is None else ["--force", f"--reason={force_reason}"]
    command = ["capsight", "promote", "--json", *flags, *(["--", model] if model else [])]
    try:
        root = layout.find_workspace()
        outcome = json.loads(
            run_command("promote", root, command, retries, has_result=True).result()
        )
    except CapsightError as error:
        return Failed(message=str(error))
    gates = [
        [g["gate"], "passed" if g["passed"] else "FAILED", g["finding"]] for g in outcome["gates"]
    ]
    routes = {outcome["model"]: version_route(outcome["model"]), "Its run": run_route(outcome)}
    publish_summary(root, "promote", table([["gate", outcome["decision"], ""], *gates]), routes)
    if outcome["decision"].endswith("refused"):
        failed = "; ".join(
            f"{name}: {finding}" for name, state, finding in gates if state == "FAILED"
        )
        return Failed(message=f"{outcome['model']} is not promoted. {failed}")
    return outcome
