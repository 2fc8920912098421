"""Spends a time budget on ever dearer recipes, and finds the best of them by validation."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from capsight.api.sweeps import Runner, run_sweep
from capsight.config.loading import load_config, merged, resolve
from capsight.config.schema import Config
from capsight.config.sweep_file import Trial, listed_trials
from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.runs.execution import Execution
from capsight.pipeline.sweeps.budget import budget_seconds, recipes
from capsight.pipeline.sweeps.trials import best_trial, summary
from capsight.utils.terminal import Report, as_clock

_BESIDE_TRAINING = 1.3
"""A trial's time over that of its feature pass and steps, for checks, scoring and registering."""
_SECONDS_TO_FINISH = 60
"""Kept back for scoring the best trial on the test split."""


def best_overrides(
    paths: WorkspacePaths,
    budget: str,
    overrides: Mapping[str, Any],
    run: Callable[[Execution, str], dict[str, Any]],
    report: Report,
    jobs: int = 1,
) -> dict[str, Any]:
    """The overrides of the best trial. A run with them finds its training done.

    The first recipe always runs. `run` carries out one trial, and `jobs` share the machine.
    """
    deadline = time.monotonic() + budget_seconds(budget) - _SECONDS_TO_FINISH
    base = load_config(paths.params)
    given = merged(base, overrides)
    sweep = recipes(resolve(base, given), given)

    def within_budget(
        trials: Sequence[Trial], is_finished: Callable[[Trial], bool]
    ) -> Iterator[Trial]:
        yield trials[0]
        for trial in trials[1:] if is_finished(trials[0]) else ():
            if is_finished(trial):
                yield trial
                continue
            if time.monotonic() >= deadline:
                report(f"The budget is spent, so `{trial.name}` is not tried.")
                return
            try:
                needed = _seconds_for(paths, resolve(base, *trial.layers))
            except CapsightError as error:
                report(f"`{trial.name}` is not tried. {error}")
                return
            if needed > (left := max(0, deadline - time.monotonic())):
                times = f"about {as_clock(needed)}, and {as_clock(left)} is left"
                report(f"`{trial.name}` is not tried: it needs {times}.")
                return
            # If the estimate was wrong, it pauses, and a later budget resumes it.
            yield trial._replace(layers=[*trial.layers, {"runtime.time_limit_minutes": left / 60}])

    runner = Runner(1, run, map, lambda: nullcontext(jobs))
    result = run_sweep(paths, sweep, runner, report, within_budget)
    if result.trials[0] in result.failed:
        raise CapsightError(result.trials[0]["error"])
    report(f"On the validation split:\n{summary(result.trials, result.metric, None)}")
    for failed in result.failed:
        report(f"warning: `{failed['name']}` did not finish. {failed['error']}")
    if not (best := best_trial(result.trials, sweep.better or "higher")):
        raise CapsightError(f"No trial gave {sweep.metric}. Check train.checks.keep_best.metric.")
    trial = next(trial for trial in listed_trials(sweep) if trial.name == best["name"])
    return merged(base, *trial.layers[:-1])  # Without the last, which kept it from the test split.


def _seconds_for(paths: WorkspacePaths, config: Config) -> float:
    from capsight.models.hardware import choose_hardware
    from capsight.training.distributed.launcher import local_ranks
    from capsight.workspace.doctor.estimate import estimate

    hardware = choose_hardware(config.runtime.device, config.train.precision)
    needs = estimate(paths, config, hardware, local_ranks(config.runtime), 0)
    return _BESIDE_TRAINING * needs.seconds
