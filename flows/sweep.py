"""The sweep flow: one pretrain flow after another, on the same prepared data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prefect import flow

from capsight.api.results import SweepResult
from capsight.api.sweeps import run_sweep
from capsight.errors import CapsightError
from capsight.flows.pretrain import pretrain_flow
from capsight.flows.support import (
    Retries,
    failing_plainly,
    log,
    publish_summary,
    result_of,
    run_route,
)
from capsight.workspace.paths import WorkspacePaths


@flow(name="sweep-flow", persist_result=False)
@failing_plainly
def sweep_flow(file: str, retries: Retries = 3) -> dict[str, Any]:
    """Runs a sweep's trials. Run again, it skips those that are finished.

    Args:
        file: A sweep file in the workspace, or the name of a published ablation.
        retries: For each stage, after a transient error, such as a server that is down.
    """

    def as_subflow(name: str, overrides: dict[str, Any], tags: Mapping[str, str]) -> dict[str, Any]:
        # Prefect takes braces in a name for a template.
        named = pretrain_flow.with_options(
            flow_run_name=name.translate(str.maketrans("{}/", "() "))
        )
        return result_of(named(overrides, retries, dict(tags), return_state=True))

    paths = WorkspacePaths.find(Path())
    result = run_sweep(paths, file, as_subflow, log)
    publish_summary(paths, "sweep", result.table, {"The sweep": run_route(result.as_json())})
    if result.failed:
        raise TrialsFailedError(result)
    return result.as_json()


class TrialsFailedError(CapsightError):
    def __init__(self, result: SweepResult) -> None:
        super().__init__(result)
        self.results = result.as_json()

    def __str__(self) -> str:
        failed = self.args[0].failed
        listed = "".join(f"\n  {trial['name']}: {trial['error']}" for trial in failed)
        return f"{len(failed)} of the trials failed. A new run tries only those.{listed}"
