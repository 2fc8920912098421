"""Stops a search's trial that is behind those that had finished when it began."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from capsight.config.metrics import Direction
from capsight.errors import CapsightError, Pruned
from capsight.tracking.event_log import EventLog
from capsight.utils.extras import install_command

Curve = list[tuple[int, float]]


class Pruning(NamedTuple):
    """All that a pruner judges by, so that the clock and running trials play no part."""

    metric: str
    better: Direction
    settings: dict[str, Any]
    """The fields of `PrunerConfig`."""
    earlier: list[Curve]

    def is_hopeless(self, curve: Curve) -> bool:
        optuna, settings = import_optuna(), self.settings
        pruner = optuna.pruners.PercentilePruner(
            settings["percentile"],
            n_startup_trials=settings["startup_trials"],
            n_warmup_steps=settings["warmup_steps"],
        )
        study = optuna.create_study(direction=GOALS[self.better], pruner=pruner)
        for earlier_curve in filter(None, self.earlier):
            study.add_trial(
                optuna.trial.create_trial(value=0, intermediate_values=dict(earlier_curve))
            )
        trial = study.ask()
        for step, value in curve:
            trial.report(value, step)
        return bool(trial.should_prune())


GOALS = {"higher": "maximize", "lower": "minimize"}


def import_optuna() -> Any:
    try:
        import optuna
    except ImportError as error:
        raise CapsightError(f"A search needs Optuna. Run {install_command('optuna')}.") from error
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna


class Pruner:
    """A logger, which comes after the event log."""

    def __init__(self, pruning: Pruning, event_log: EventLog, steps: int) -> None:
        self._pruning, self._event_log, self._steps = pruning, event_log, steps

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        name = self._pruning.metric
        if name not in metrics or step >= self._steps:
            return
        # From the log, which has the points of earlier attempts too.
        points = self._event_log.record().points()
        curve = sorted((at, value) for key, at, value in points if key == name and at <= step)
        if self._pruning.is_hopeless(curve):
            raise Pruned(
                f"at step {step}, its {name} of {metrics[name]:.4g} was behind the others'"
            )
