"""`capsight run`, `sweep`, `doctor` and `up`."""

import contextlib
import shlex
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from capsight.api.pipeline import run_pipeline
from capsight.api.session import Session
from capsight.cli.output import show
from capsight.cli.prefect_server import choose_prefect
from capsight.cli.run_summary import run_summary, runs_table
from capsight.config.documents import parse_assignments
from capsight.config.sections.tasks import declared_by
from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.runs.execution import executing
from capsight.pipeline.runs.submission import Snapshot, submit
from capsight.pipeline.sweeps.trials import summary
from capsight.utils.process import import_quickly
from capsight.utils.secrets import without_credentials
from capsight.utils.subprocesses import scripts_folder
from capsight.utils.terminal import as_size, report
from capsight.workspace.servers.local import Addresses, Servers


def run_run(arguments: Namespace) -> None:
    paths, overrides = WorkspacePaths.find(Path()), parse_assignments(arguments.set)
    submission = submit(Snapshot.of(paths), overrides)
    with executing(submission, report) as execution:

        def has_work() -> bool:
            if is_stale := not execution.ask(report, "is_idle"):
                execution.send("warm_up")  # Beside Prefect's own start.
            return is_stale

        if choose_prefect(paths, has_work):
            results = import_quickly("capsight.flows.pretrain").run_as_flow(execution)
        else:
            results = run_pipeline(execution, report).as_json()
        summary = run_summary(paths, declared_by(submission.config.evaluate), results)
    show(arguments, results, summary)


def run_runs(arguments: Namespace) -> None:
    from capsight.api.workspace import Workspace

    workspace, name = Workspace(), arguments.name
    if bool(name) != bool(arguments.action):
        raise CapsightError(f"Say which run: `capsight runs {arguments.action} NAME`.")
    if arguments.action == "apply":
        workspace.apply_run(name)
        show(arguments, {"name": name}, f"The workspace has the outputs of {name}.")
    elif arguments.action == "remove":
        freed = workspace.remove_run(name)
        show(
            arguments,
            {"name": name, "freed_bytes": freed},
            f"Removed {name}: {as_size(freed)} freed.",
        )
    else:
        runs = workspace.runs()
        show(arguments, [own.as_json() for own in runs], runs_table(runs))


def run_sweep(arguments: Namespace) -> None:
    from capsight.api.sweeps import plan_sweep, sweep_path

    paths, file = WorkspacePaths.find(Path()), sweep_path(arguments.file)
    planned = plan_sweep(paths, file)
    if arguments.dry_run:
        show(arguments, planned, "\n".join(planned))
        return

    def show_trials(results: dict[str, Any]) -> None:
        table = summary(results["trials"], results["metric"], results["best"])
        show(arguments, results, f"{table}\n\nNext: capsight compare --sweep {results['name']}")

    choose_prefect(paths)
    from capsight.flows.support import result_of
    from capsight.flows.sweep import TrialsFailedError, sweep_flow

    try:
        show_trials(result_of(sweep_flow(file, jobs=arguments.jobs, return_state=True)))
    except TrialsFailedError as error:
        show_trials(error.results)
        raise


def run_doctor(arguments: Namespace) -> None:
    found = Session.here().doctor(parse_assignments(arguments.set))
    lines = (f"{own['status']:8} {own['name']:15} {own['detail']}" for own in found.checks)
    show(arguments, found.as_json(), "\n".join(lines))
    if found.failed:
        raise CapsightError(f"A run would fail here: see {', '.join(found.failed)}.")


def run_up(arguments: Namespace) -> None:
    servers = Servers(WorkspacePaths.find(Path()))
    report("Starting Prefect and MLflow...")
    with (
        contextlib.suppress(KeyboardInterrupt),
        servers.running(arguments.prefect_port, arguments.mlflow_port, arguments.jobs) as addresses,
    ):
        print(_instructions(addresses), flush=True)
        while True:
            servers.check()
            time.sleep(1)


def _instructions(addresses: Addresses) -> str:
    return f"""
Prefect  {without_credentials(addresses.prefect_ui)}
MLflow   {addresses.mlflow_page("/experiments")}

In a second terminal:

  export PATH={shlex.quote(scripts_folder())}:"$PATH"
  export PREFECT_API_URL={shlex.quote(without_credentials(addresses.prefect_api))} DO_NOT_TRACK=true
  prefect deployment run pretrain-flow/{addresses.deployment} --watch

To change values for one run, add: -p 'overrides={{"train.steps": 500}}'
Ctrl-C stops everything."""
