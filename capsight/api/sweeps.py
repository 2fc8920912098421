"""Runs a sweep's trials, one after another. The caller says how: a flow makes each a subflow."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from capsight.api.results import ModelAddress, SweepResult
from capsight.config.loading import merged, resolve
from capsight.config.sweep_file import Trial, load_sweep
from capsight.errors import CapsightError
from capsight.utils.terminal import Report
from capsight.workspace.overrides import current_config
from capsight.workspace.paths import WorkspacePaths
from capsight.workspace.search import Outcome, search
from capsight.workspace.sweep_trials import (
    best_trial,
    checked_trials,
    direction,
    summary,
    trial_key,
)

RunTrial = Callable[[str, dict[str, Any], Mapping[str, str]], dict[str, Any]]
"""Takes a trial's name, overrides and tags. Gives what `capsight run --json` does."""


def sweep_path(file: str) -> str:
    """From the current folder if it is there; else it is in the workspace, or a shipped one."""
    return str(Path(file).absolute()) if Path(file).is_file() else file


def plan_sweep(paths: WorkspacePaths, file: str) -> dict[str, dict[str, Any]]:
    """Each trial's overrides, checked."""
    base = current_config(paths)
    trials = checked_trials(base, load_sweep(file, paths.root))
    return {trial.name: merged(base, *trial.layers) for trial in trials}


def run_sweep(paths: WorkspacePaths, file: str, run_trial: RunTrial, report: Report) -> SweepResult:
    from capsight.tracking.store import open_experiment
    from capsight.tracking.sweeps import SweepRun

    sweep, config = load_sweep(file, paths.root), current_config(paths)
    trials, metric, status = checked_trials(config, sweep), sweep.metric or "val/loss", "KILLED"
    better = direction(sweep, resolve(config, *trials[0].layers))
    with open_experiment(paths.store, config.runtime.experiment) as (client, experiment_id):
        parent = SweepRun(client, experiment_id, sweep.name, sweep.model_dump(mode="json"))

        def finish(trial: Trial) -> Outcome:
            base, tags = current_config(paths), parent.tags(trial.setting, trial.name)
            key = trial_key(paths.root, own := resolve(base, *trial.layers))
            if done := parent.finished(key):
                report(f"{trial.name} is finished already.")
                return done | {"skipped": True}
            try:
                run = run_trial(trial.name, merged(base, *trial.layers), tags)
                outcome = {
                    "run_id": run["run_id"],
                    "registry": own.registry.name,
                    "version": run["version"],
                }
            except CapsightError as error:
                outcome = {"error": str(error)[:500]}
            parent.record(key, outcome, tags)
            return outcome

        def attempt(trial: Trial) -> Outcome:
            outcome = finish(trial)
            value = parent.metric(outcome["run_id"], metric) if "run_id" in outcome else None
            return {"name": trial.name, "setting": trial.setting, **outcome, "value": value}

        try:
            outcomes = (
                search(sweep, better, attempt) if sweep.search else list(map(attempt, trials))
            )
            status = "FAILED" if any("error" in outcome for outcome in outcomes) else "FINISHED"
        finally:
            parent.end(status)
        address = None
        if sweep.metric and (best := best_trial(outcomes, better)):
            client.set_registered_model_alias(best["registry"], "candidate", str(best["version"]))
            address = ModelAddress.of(f"models:/{best['registry']}/{best['version']}", paths.home)
    table = summary(outcomes, metric, address)
    return SweepResult(
        sweep.name, parent.run_id, parent.experiment_id, metric, address, outcomes, table
    )
