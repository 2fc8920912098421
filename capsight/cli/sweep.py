"""`capsight sweep`."""

import json
import os
from argparse import Namespace
from typing import Any

from capsight.cli.prefect_server import choose_prefect
from capsight.config.sweep_file import load_sweep
from capsight.errors import CapsightError
from capsight.workspace import paths as layout
from capsight.workspace.sweep_trials import checked_trials, summary


def run(arguments: Namespace) -> None:
    file = os.path.abspath(arguments.file) if os.path.isfile(arguments.file) else arguments.file
    sweep, root = load_sweep(file), layout.find_workspace()
    os.chdir(root)
    trials = checked_trials(root, sweep)
    if arguments.dry_run:
        listed = {trial.name: trial.overrides for trial in trials}
        print(json.dumps(listed, indent=2) if arguments.json else "\n".join(listed))
        return
    choose_prefect(root)
    from capsight.flows.sweep import TrialsFailedError, sweep_flow

    state = sweep_flow(file, return_state=True)
    results: Any = state.result(raise_on_failure=False)
    results = results.results if isinstance(results, TrialsFailedError) else results
    if isinstance(results, dict):
        hint = f"\n\nNext: capsight compare --sweep {sweep.name}"
        print(json.dumps(results, indent=2) if arguments.json else summary(results) + hint)
    if not state.is_completed():
        raise CapsightError(state.message)
