"""The commands that start Prefect, servers or a stage, which a library call never does."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from capsight.api.parameters import Budget, Jobs, Overrides, RunOverrides, SweepFile
from capsight.api.results import Result, as_json
from capsight.api.workspace import Workspace
from capsight.config.stage_names import Stage
from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.process import import_quickly
from capsight.utils.terminal import as_size, report

if TYPE_CHECKING:
    from capsight.pipeline.runs.execution import Execution


@dataclass(frozen=True)
class Output(Result):
    """A result whose text is written as it is made."""

    document: Any
    table: str
    problem: str = ""

    def as_json(self) -> Any:
        return self.document

    def failure(self) -> str:
        return self.problem


def run(*, overrides: RunOverrides = None, budget: Budget = None) -> Output:
    """Train, evaluate and register a model. Only what has changed is run again."""
    from capsight.api.pipeline import run_pipeline
    from capsight.cli.prefect_server import choose_prefect
    from capsight.cli.run_summary import run_summary
    from capsight.pipeline.runs.execution import executing
    from capsight.pipeline.runs.submission import Snapshot, submit

    paths = WorkspacePaths.find(Path())
    if budget is not None:
        overrides = _best_within(paths, budget, overrides or {})
    submission = submit(Snapshot.of(paths), overrides or {})
    with executing(submission, report) as execution:

        def has_work() -> bool:
            if is_stale := not execution.ask(report, "is_idle"):
                execution.send("warm_up")  # While Prefect starts.
            return is_stale

        if choose_prefect(paths, has_work):
            results = import_quickly("capsight.flows.pretrain").run_as_flow(execution)
        else:
            results = run_pipeline(execution, report).as_json()
        return Output(results, run_summary(paths, submission.config.evaluate, results))


def _best_within(paths: WorkspacePaths, budget: str, overrides: Overrides) -> Overrides:
    from capsight.api.budget import best_overrides
    from capsight.cli.prefect_server import choose_prefect

    def run_trial(execution: "Execution", name: str) -> dict[str, Any]:
        choose_prefect(paths)
        return import_quickly("capsight.flows.pretrain").run_as_flow(execution, name=name)

    return best_overrides(paths, budget, overrides, run_trial, report)


def runs(
    action: Annotated[
        Literal["apply", "remove"] | None, "make its outputs the workspace's, or delete it"
    ] = None,
    name: Annotated[str, "a run's name, from the list"] = "",
) -> Output:
    """List this workspace's runs, or apply or remove one."""
    from capsight.cli.run_summary import runs_table

    workspace = Workspace()
    if bool(name) != bool(action):
        raise CapsightError(f"Say which run: `capsight runs {action} NAME`.")
    if action == "apply":
        workspace.apply_run(name)
        return Output({"name": name}, f"The workspace has the outputs of {name}.")
    if action == "remove":
        freed = workspace.remove_run(name)
        return Output(
            {"name": name, "freed_bytes": freed}, f"Removed {name}: {as_size(freed)} freed."
        )
    return Output(as_json(found := workspace.runs()), runs_table(found))


def sweep(
    file: SweepFile,
    *,
    dry_run: Annotated[bool, "check and list the trials"] = False,
    jobs: Jobs = 1,
) -> Output:
    """Run a hyperparameter sweep. Finished trials are skipped."""
    from capsight.api.sweeps import plan_sweep, sweep_path
    from capsight.cli.prefect_server import choose_prefect

    paths, file = WorkspacePaths.find(Path()), sweep_path(os.fspath(file))
    planned = plan_sweep(paths, file)
    if dry_run:
        return Output(planned, "\n".join(planned))
    choose_prefect(paths)
    result = import_quickly("capsight.flows.sweep").sweep_as_flow(file, jobs)
    text = f"{result.table}\n\nNext: capsight compare --sweep {result.name}"
    return Output(result.as_json(), text, result.failure())


def up(
    *,
    prefect_port: Annotated[int | None, "Prefect's port; default: 4200 if it is free"] = None,
    mlflow_port: Annotated[int | None, "MLflow's port; default: 5000 if it is free"] = None,
    jobs: Annotated[int | None, "deployment runs at a time; default: one per GPU, or 2"] = None,
) -> None:
    """Start Prefect, the deployments and the MLflow UI, until Ctrl-C."""
    from capsight.workspace.servers.local import Servers

    servers = Servers(WorkspacePaths.find(Path()))
    report("Starting Prefect and MLflow...")
    with suppress(KeyboardInterrupt), servers.running(prefect_port, mlflow_port, jobs) as addresses:
        print(addresses.instructions(), flush=True)
        while True:
            servers.check()
            time.sleep(1)


def stage(
    name: Annotated[Stage, "the stage"], task: Annotated[str, "the task, for evaluate"] = ""
) -> None:
    """Run one stage, as dvc.yaml does."""
    from capsight.pipeline.dvc.watchdog import when_dvc_ends

    # DVC passes no signal on, and would leave this process to race the next attempt.
    when_dvc_ends(lambda: os.kill(os.getpid(), signal.SIGTERM))
    import_quickly("capsight.steps").run_stage(name, task)
