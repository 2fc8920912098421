"""Runs a sweep's trials. The caller says how: a flow makes each a subflow."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from capsight.api.results import ModelAddress, SweepResult
from capsight.config.loading import load_config, merged, resolve
from capsight.config.sweep_file import Sweep, Trial, load_sweep
from capsight.errors import CapsightError, Pruned
from capsight.pipeline.overrides import outputs_locked
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.runs.execution import Execution, apply_outputs, executing
from capsight.pipeline.runs.folder import RunFolder
from capsight.pipeline.runs.submission import Snapshot, submit
from capsight.pipeline.sweeps.pruning import Pruning
from capsight.pipeline.sweeps.search import Outcome, search
from capsight.pipeline.sweeps.trials import (
    best_trial,
    checked_trials,
    direction,
    summary,
    trial_key,
)
from capsight.utils.terminal import Report

if TYPE_CHECKING:
    from capsight.tracking.sweeps import SweepRun


class Runner(NamedTuple):
    jobs: int
    run: Callable[[Execution, str], dict[str, Any]]
    """Takes a trial and its name. Gives what `capsight run --json` does."""
    at_once: Callable[[Callable[[Trial], Outcome], Sequence[Trial]], Iterable[Outcome]]
    """A `map` over `jobs` threads."""
    share: Callable[[], AbstractContextManager[int]]
    """Held during a trial. Gives how many runs share the machine."""


Schedule = Callable[[Sequence[Trial], Callable[[Trial], bool]], Iterable[Trial]]
"""Takes the listed trials and a test of whether one is finished. Yields each as its turn comes."""


def sweep_path(file: str) -> str:
    """A sweep file's absolute path, or the name as given if no such file is here."""
    return str(Path(file).absolute()) if Path(file).is_file() else file


def plan_sweep(paths: WorkspacePaths, file: str) -> dict[str, dict[str, Any]]:
    """Each trial's overrides, checked."""
    base = load_config(paths.params)
    trials = checked_trials(base, load_sweep(file, paths.root))
    return {trial.name: merged(base, *trial.layers) for trial in trials}


class _Trials:
    def __init__(
        self, snapshot: Snapshot, parent: "SweepRun", metric: str, runner: Runner, report: Report
    ) -> None:
        self._snapshot, self._parent, self._metric = snapshot, parent, metric
        self._runner, self._report = runner, report
        self._running, self._is_stopped = set[Execution](), False
        self.computed: dict[str, RunFolder] = {}
        """The runs that this call finished, by trial."""

    def is_finished(self, trial: Trial) -> bool:
        config = resolve(self._snapshot.config, *trial.layers)
        return bool(self._parent.finished(trial_key(self._snapshot.paths.root, config)))

    def attempt(self, trials: Iterable[Trial], pruning: Pruning | None = None) -> list[Outcome]:
        def attempt_one(trial: Trial) -> Outcome:
            outcome = self._finish(trial, pruning)
            value = (
                self._parent.metric(outcome["run_id"], self._metric)
                if "run_id" in outcome
                else None
            )
            return {"name": trial.name, "setting": trial.setting, **outcome, "value": value}

        if self._runner.jobs > 1:
            return list(self._runner.at_once(attempt_one, list(trials)))
        return list(map(attempt_one, trials))

    def stop(self) -> None:
        """Stops the running trials, since only the main thread hears a signal."""
        self._is_stopped = True
        for execution in list(self._running):
            execution.stop()

    def _finish(self, trial: Trial, pruning: Pruning | None) -> Outcome:
        if self._is_stopped:
            return {"error": "The sweep was stopped."}
        base, tags = self._snapshot.config, self._parent.tags(trial.setting, trial.name)
        key = trial_key(self._snapshot.paths.root, config := resolve(base, *trial.layers))
        if (done := self._parent.finished(key)) and (pruning or "pruned" not in done):
            self._report(f"{trial.name} is finished already.")
            return done | {"skipped": True}
        try:
            run = self._run(trial, tags, pruning)
            outcome = {
                "run_id": run["run_id"],
                "registry": config.registry.name,
                "version": run["version"],
            }
        except Pruned as error:
            outcome = {"pruned": str(error)}
        except CapsightError as error:
            outcome = {"error": str(error)[:500]}
        self._parent.record(key, outcome, tags)
        return outcome

    def _run(self, trial: Trial, tags: dict[str, str], pruning: Pruning | None) -> dict[str, Any]:
        overrides = merged(self._snapshot.config, *trial.layers)
        options = {"tags": tags, "is_trial": True, "pruning": pruning and pruning._asdict()}
        submission = submit(self._snapshot, overrides, **options)
        with self._runner.share() as jobs, executing(submission, self._report, jobs) as execution:
            self._running.add(execution)
            try:
                if self._is_stopped:
                    execution.stop()
                result = self._runner.run(execution, trial.name)
            finally:
                self._running.remove(execution)
        self.computed[trial.name] = submission.run
        return result


def run_sweep(
    paths: WorkspacePaths,
    sweep: Sweep,
    runner: Runner,
    report: Report,
    schedule: Schedule | None = None,
) -> SweepResult:
    from capsight.tracking.registry import move_candidate
    from capsight.tracking.store import open_experiment
    from capsight.tracking.sweeps import SweepRun

    snapshot = Snapshot.of(paths)
    config, metric, status = snapshot.config, sweep.metric or "val/loss", "KILLED"
    listed = checked_trials(config, sweep)
    better = direction(sweep, resolve(config, *listed[0].layers))
    with open_experiment(paths.store, config.runtime.experiment) as (client, experiment_id):
        plan = sweep.model_dump(mode="json")
        parent = SweepRun(client, experiment_id, sweep.name, config.registry.name, plan)
        trials = _Trials(snapshot, parent, metric, runner, report)
        try:
            if sweep.search:
                outcomes = search(sweep, better, runner.jobs, trials.attempt, parent.curve)
            else:
                outcomes = trials.attempt(
                    schedule(listed, trials.is_finished) if schedule else listed
                )
            status = "FAILED" if any("error" in outcome for outcome in outcomes) else "FINISHED"
        finally:
            trials.stop()
            parent.end(status)
        computed = [outcome for outcome in outcomes if outcome["name"] in trials.computed]
        best = best_trial(outcomes, better) if sweep.metric else None
        with outputs_locked(paths, report):
            for chosen in [best] if best else computed[-1:]:
                move_candidate(client, chosen["registry"], str(chosen["version"]))
            for last in computed[-1:]:
                apply_outputs(trials.computed[last["name"]], report)
    address = None
    if best:
        address = ModelAddress.of(f"models:/{best['registry']}/{best['version']}", paths.home)
    table = summary(outcomes, metric, address)
    return SweepResult(
        sweep.name, parent.run_id, parent.experiment_id, metric, address, outcomes, table
    )
