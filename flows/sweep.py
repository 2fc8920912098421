"""The sweep flow: one pretrain flow after another, on the same prepared data."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from prefect import State, flow, get_run_logger
from prefect.states import Failed

from capsight.config.loading import load_config
from capsight.config.sections.promotion import higher_is_better
from capsight.config.sweep_file import Range, Sweep, Trial, load_sweep, seeded
from capsight.errors import CapsightError
from capsight.flows.pretrain import Retries, pretrain_flow
from capsight.flows.summaries import publish_summary, run_route
from capsight.tracking.store import open_experiment
from capsight.tracking.sweeps import SweepRun
from capsight.workspace import paths as layout
from capsight.workspace.overrides import unchanged_params
from capsight.workspace.sweep_trials import (
    best_trial,
    by_setting,
    checked_trials,
    summary,
    trial_key,
)

Outcome = dict[str, Any]


class TrialsFailedError(CapsightError):
    def __init__(self, message: str, results: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.results = results


@flow(name="sweep-flow", persist_result=False)
def sweep_flow(file: str, retries: Retries = 3) -> dict[str, Any] | State[Any]:
    """Runs a sweep's trials. Run again, it skips those that are finished.

    Args:
        file: A sweep file in the workspace, or the name of a published ablation.
        retries: For each stage, after a fault that may pass, such as a server that is down.
    """
    try:
        root, sweep = layout.find_workspace(), load_sweep(file)
        results = _run(root, sweep, retries)
    except CapsightError as error:
        return Failed(message=str(error))
    publish_summary(root, "sweep", summary(results), {"The sweep": run_route(results)})
    if failed := [trial for trial in results["trials"] if "error" in trial]:
        listed = "".join(f"\n  {trial['name']}: {trial['error']}" for trial in failed)
        message = f"{len(failed)} of the trials failed. A new run tries only those.{listed}"
        return Failed(message=message, data=TrialsFailedError(message, results))
    return results


def _run(root: Path, sweep: Sweep, retries: int) -> dict[str, Any]:
    trials, config = checked_trials(root, sweep), load_config(unchanged_params(root))
    metric, status = sweep.metric or "val/loss", "KILLED"
    with open_experiment(config.runtime.experiment) as (client, experiment_id):
        parent = SweepRun(client, experiment_id, sweep.name, sweep.model_dump(mode="json"))

        def attempt(trial: Trial) -> Outcome:
            outcome = _finish(root, parent, trial, retries)
            value = parent.metric(outcome["run_id"], metric) if "run_id" in outcome else None
            return {"name": trial.name, "setting": trial.setting, **outcome, "value": value}

        try:
            outcomes = _search(sweep, attempt) if sweep.search else list(map(attempt, trials))
            status = "FAILED" if any("error" in outcome for outcome in outcomes) else "FINISHED"
        finally:
            parent.end(status)
        best = best_trial(outcomes, metric) if sweep.metric else None
        if best:
            client.set_registered_model_alias(best["registry"], "candidate", str(best["version"]))
    address = best and f"models:/{best['registry']}/{best['version']}"
    places = {"run_id": parent.run_id, "experiment_id": parent.experiment_id}
    return {"name": sweep.name, **places, "metric": metric, "best": address, "trials": outcomes}


def _finish(root: Path, parent: SweepRun, trial: Trial, retries: int) -> Outcome:
    key, tags = trial_key(root, trial), parent.tags(trial.setting, trial.name)
    if done := parent.finished(key):
        get_run_logger().info("%s is finished already.", trial.name)
        return done | {"skipped": True}
    # Prefect takes braces in a name for a template.
    name = trial.name.replace("{", "(").replace("}", ")").replace("/", " ")
    state = pretrain_flow.with_options(flow_run_name=name)(
        trial.overrides, retries, tags, return_state=True
    )
    outcome: Outcome = {"error": (state.message or "")[:500]}
    if state.is_completed():
        results: Any = state.result()
        registry = results["model"].removeprefix("models:/").partition("@")[0]
        outcome = {"run_id": results["run_id"], "registry": registry, "version": results["version"]}
    parent.record(key, outcome, tags)
    return outcome


def _search(sweep: Sweep, attempt: Callable[[Trial], Outcome]) -> list[Outcome]:
    """Seeded, so a restart is asked for the same trials, and finds the finished ones."""
    try:
        import optuna
    except ImportError as error:
        raise CapsightError("A search needs Optuna. Run `pip install optuna`.") from error
    assert sweep.search
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    direction: Literal["maximize", "minimize"] = (
        "maximize" if higher_is_better(sweep.metric or "") else "minimize"
    )
    study = optuna.create_study(
        direction=direction, sampler=optuna.samplers.TPESampler(seed=sweep.search.seed)
    )
    outcomes = []
    for _ in range(sweep.search.trials):
        asked = study.ask()
        point = {key: _suggest(asked, key, space) for key, space in sweep.search.space.items()}
        own = list(map(attempt, seeded(sweep, [], point)))
        (values,) = by_setting(own).values()
        study.tell(
            asked,
            fmean(values) if values else None,
            None if values else optuna.trial.TrialState.FAIL,
        )
        outcomes += own
    return outcomes


def _suggest(asked: Any, key: str, space: Range | tuple[Any, ...]) -> Any:
    if not isinstance(space, Range):
        return space[asked.suggest_categorical(key, range(len(space)))]
    are_whole = isinstance(space.low, int) and isinstance(space.high, int)
    suggest = asked.suggest_int if are_whole else asked.suggest_float
    return suggest(key, space.low, space.high, log=space.log)
