"""Hyperparameter search, with Optuna."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from capsight.config.metrics import Direction
from capsight.config.sweep_file import Range, Sweep, Trial, seeded
from capsight.errors import CapsightError
from capsight.workspace.sweep_trials import by_setting

Outcome = dict[str, Any]


def search(sweep: Sweep, better: Direction, attempt: Callable[[Trial], Outcome]) -> list[Outcome]:
    """Seeded, so a restart is asked for the same trials, and finds the finished ones."""
    try:
        import optuna
    except ImportError as error:
        raise CapsightError("A search needs Optuna. Run `pip install optuna`.") from error
    assert sweep.search
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        direction="maximize" if better == "higher" else "minimize",
        sampler=optuna.samplers.TPESampler(seed=sweep.search.seed),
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
