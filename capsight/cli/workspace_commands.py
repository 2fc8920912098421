"""`capsight run`, `sweep`, `doctor` and `up`."""

import contextlib
import shlex
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from capsight.api.session import Session
from capsight.cli.output import show
from capsight.cli.prefect_server import choose_prefect
from capsight.cli.run_summary import run_summary
from capsight.config.documents import parse_assignments
from capsight.config.sections.tasks import declared_by
from capsight.errors import CapsightError
from capsight.utils.secrets import without_credentials
from capsight.utils.terminal import report
from capsight.workspace import checks
from capsight.workspace.overrides import current_config
from capsight.workspace.paths import WorkspacePaths
from capsight.workspace.processes import scripts_folder
from capsight.workspace.servers import Addresses, Servers
from capsight.workspace.sweep_trials import summary


def run_run(arguments: Namespace) -> None:
    paths, overrides = WorkspacePaths.find(Path()), parse_assignments(arguments.set)
    # The flow checks these too, but only once a server has started.
    checks.check_run(paths, config := current_config(paths, overrides))
    choose_prefect(paths)
    from capsight.flows.pretrain import pretrain_flow
    from capsight.flows.support import result_of

    results = result_of(pretrain_flow(overrides, return_state=True))
    show(arguments, results, run_summary(paths, declared_by(config.evaluate), results))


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
        show_trials(result_of(sweep_flow(file, return_state=True)))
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
        servers.running(arguments.prefect_port, arguments.mlflow_port) as addresses,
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
  prefect deployment run pretrain-flow/local --watch

To change values for one run, add: -p 'overrides={{"train.steps": 500}}'
Ctrl-C stops everything."""
