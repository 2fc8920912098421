"""Hyperparameter search, with Optuna."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from capsight.config.metrics import Direction
from capsight.config.sweep_file import Range, Sweep, Trial, seeded
from capsight.pipeline.sweeps.pruning import GOALS, Curve, Pruning, import_optuna
from capsight.pipeline.sweeps.trials import by_setting

Outcome = dict[str, Any]
Attempt = Callable[[Sequence[Trial], Pruning | None], list[Outcome]]

# Where these differ, two trials are not equally far along at the same step.
_PACE = ("train.steps", "train.epochs", "train.batch_size", "train.percentage")
# And where these do, their losses are not of the same thing.
_MEANING = (
    "data",
    "generate",
    "vocabulary",
    "tokenize",
    "model.objective",
    "model.masking",
    "model.contrastive.loss",
    "model.contrastive.weight",
)


def search(
    sweep: Sweep,
    better: Direction,
    jobs: int,
    attempt: Attempt,
    curve_of: Callable[[str, str], Curve],
) -> list[Outcome]:
    """Runs a seeded search in rounds of `jobs`, so that a restart asks for the same trials.

    `curve_of` takes a run's id and a metric.
    """
    assert sweep.search
    optuna, space, left = import_optuna(), sweep.search.space, sweep.search.trials
    sampler = optuna.samplers.TPESampler(seed=sweep.search.seed)
    study = optuna.create_study(direction=GOALS[better], sampler=sampler)
    states = optuna.trial.TrialState
    outcomes, pruning = list[Outcome](), _pruning(sweep, better)
    while round_ := [study.ask() for _ in range(min(jobs, left))]:
        points = [
            {key: _suggest(asked_trial, key, space[key]) for key in space} for asked_trial in round_
        ]
        settings = [seeded(sweep, [], point) for point in points]
        found = iter(attempt([trial for trials in settings for trial in trials], pruning))
        for asked, trials in zip(round_, settings, strict=True):
            results = [next(found) for _ in trials]
            (values,) = by_setting(results).values()
            if any("pruned" in outcome for outcome in results):
                study.tell(asked, state=states.PRUNED)
            else:
                study.tell(asked, *([fmean(values)] if values else [None, states.FAIL]))
            if pruning:
                curves = [curve_of(o["run_id"], pruning.metric) for o in results if "run_id" in o]
                pruning = pruning._replace(earlier=[*pruning.earlier, *curves])
            outcomes += results
        left -= len(round_)
    return outcomes


def _pruning(sweep: Sweep, better: Direction) -> Pruning | None:
    """Prunes by the sweep's metric if training logs it, and else by the validation loss."""
    assert sweep.search
    assert sweep.metric
    is_logged = not sweep.metric.startswith("eval/")
    metric = sweep.metric if is_logged else "val/loss"
    unfair = (*_PACE, *_MEANING * ("/loss" in metric))
    is_fair = not any(
        f"{key}.".startswith(f"{prefix}.") for key in sweep.search.space for prefix in unfair
    )
    if not (sweep.search.pruner and is_fair):
        return None
    return Pruning(metric, better if is_logged else "lower", sweep.search.pruner.model_dump(), [])


def _suggest(asked: Any, key: str, space: Range | tuple[Any, ...]) -> Any:
    if not isinstance(space, Range):
        return space[asked.suggest_categorical(key, range(len(space)))]
    are_whole = isinstance(space.low, int) and isinstance(space.high, int)
    suggest = asked.suggest_int if are_whole else asked.suggest_float
    return suggest(key, space.low, space.high, log=space.log)
