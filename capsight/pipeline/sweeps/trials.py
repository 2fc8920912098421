"""A sweep's trials in a workspace: checked first, known again, and summed up."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from capsight.config.fingerprint import fingerprint
from capsight.config.loading import resolve
from capsight.config.metrics import TRAINING, Direction, Metric, declared
from capsight.config.schema import Config
from capsight.config.sections.data import SourceConfig
from capsight.config.sweep_file import Range, Sweep, Trial, listed_trials, seeded
from capsight.data.fingerprints import data_fingerprint
from capsight.errors import CapsightError, suggestion
from capsight.pipeline.checks import check_objective
from capsight.pipeline.dvc.unwatched import unwatched_data
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.stages import code_by_stage
from capsight.reporting.markdown import table
from capsight.utils.files import facts_digest


def checked_trials(base: Config, sweep: Sweep) -> list[Trial]:
    """A misspelt key should stop the sweep now, not fail every trial. For a search, one corner."""
    trials = list(listed_trials(sweep))
    if sweep.search:
        corner = {k: v.low if isinstance(v, Range) else v[0] for k, v in sweep.search.space.items()}
        trials = seeded(sweep, [], corner)
    for trial in trials:
        try:
            # First without the last layer, which may set the split of a misspelt task.
            direction(sweep, resolve(base, *trial.layers[:-1]))
            check_objective(resolve(base, *trial.layers))
        except CapsightError as error:
            raise CapsightError(f"Sweep {sweep.name}, trial {trial.name}: {error}") from error
    return trials


def direction(sweep: Sweep, config: Config) -> Direction:
    """Which way the sweep's metric is better."""
    groups: dict[str, Sequence[Metric]] = {"val/": TRAINING, "train/": TRAINING}
    for kind, tasks in (("eval", config.evaluate), ("check", config.train.checks.tasks)):
        groups |= {f"{kind}/{name}/": task.metrics for name, task in tasks.items()}
    group, name = re.findall("(.*/|)(.*)", sweep.metric or "val/loss")[0]
    if group not in groups:
        raise CapsightError(f"it gives no metric {sweep.metric}. {suggestion(group, groups)}")
    known = declared(groups[group], name)
    if not (better := sweep.better or (known and known.better)):
        raise CapsightError(
            f"nothing says whether a higher or a lower {sweep.metric} is better. Check the "
            "name, or add `better: higher` or `better: lower` to the sweep."
        )
    return better


def trial_key(root: Path, config: Config) -> str:
    """A digest of the trial's settings, its data and its code."""
    facts = [fingerprint(config, "runtime", "promotion")]
    facts += [ascii(code) for code in code_by_stage(config).values() if code]
    facts += [ascii(data) for data in unwatched_data(WorkspacePaths(root), config).values() if data]
    places: list[tuple[str, SourceConfig]] = [(config.data.path, config.data)]
    places += [(t.data, t.reading or SourceConfig()) for t in config.evaluate.values()]
    # What a stage makes follows from the settings.
    made = (WorkspacePaths.artifacts, WorkspacePaths.scenes)
    for path, options in places:
        if not any(map(Path(path).is_relative_to, made)):
            facts.append(data_fingerprint(path, options, root))
    return facts_digest(facts, 24)


def by_setting(trials: list[dict[str, Any]]) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {}
    for trial in trials:
        setting_values = values.setdefault(trial["setting"], [])
        if trial["value"] is not None and math.isfinite(trial["value"]):
            setting_values.append(trial["value"])
    return values


def best_trial(trials: list[dict[str, Any]], better: Direction) -> dict[str, Any] | None:
    """The first seed of the best setting: the best seed would be luck, which does not last."""
    sign, values = 1 if better == "higher" else -1, by_setting(trials)
    # A mean without its pruned seeds would be too good.
    pruned = {trial["setting"] for trial in trials if "pruned" in trial}
    scored = [
        t for t in trials if t.get("value") in values[t["setting"]] and t["setting"] not in pruned
    ]
    return max(scored, key=lambda trial: sign * fmean(values[trial["setting"]]), default=None)


def summary(trials: list[dict[str, Any]], metric: str, best: str | None) -> str:
    rows = [["setting", metric, "trials"]]
    for setting, values in by_setting(trials).items():
        spread = f" ± {stdev(values):.2g}" if len(values) > 1 else ""
        group = [trial for trial in trials if trial["setting"] == setting]
        states = ", ".join(
            f"v{t['version']}" if "version" in t else "pruned" if "pruned" in t else "failed"
            for t in group
        )
        rows.append([setting, f"{fmean(values):.4g}{spread}" if values else "", states])
    return table(rows) + (f"\n\nThe best is now the candidate: {best}." if best else "")
