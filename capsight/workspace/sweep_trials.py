"""A sweep's trials in a workspace: checked first, known again, and summed up."""

import hashlib
import math
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from capsight.config.loading import load_config
from capsight.config.sections.data import SourceConfig
from capsight.config.sections.promotion import higher_is_better
from capsight.config.sweep_file import Range, Sweep, Trial, listed_trials, seeded
from capsight.data.fingerprints import fingerprint
from capsight.errors import CapsightError, suggestion
from capsight.reporting.markdown import table
from capsight.workspace import paths as layout
from capsight.workspace.overrides import unchanged_params

# Unless they are set, these stay out of a trial's key, so that earlier sweeps are known again.
_NEWER_KEYS = {
    "images": ("start_resolution", "rise_share"),
    "optimizer": ("average_decay", "muon_max_side"),
    "train": ("sync_batch_norm", "captions_per_image", "token_term", "parallel_share"),
}


def checked_trials(root: Path, sweep: Sweep) -> list[Trial]:
    """A misspelt key should stop the sweep now, not fail every trial. For a search, one corner."""
    trials = list(listed_trials(sweep))
    if sweep.search:
        corner = {k: v.low if isinstance(v, Range) else v[0] for k, v in sweep.search.space.items()}
        trials = seeded(sweep, [], corner)
    for trial in trials:
        try:
            config = load_config(unchanged_params(root), trial.overrides)
        except CapsightError as error:
            raise CapsightError(f"Sweep {sweep.name}, trial {trial.name}: {error}") from error
        group, _, rest = (sweep.metric or "val/loss").partition("/")
        known = ["val/", "train/", "check/", *(f"eval/{task}/" for task in config.evaluate)]
        if sweep.metric and not sweep.metric.startswith(tuple(known)):
            hint = suggestion(f"{group}/{rest.partition('/')[0]}/", known)
            raise CapsightError(
                f"Sweep {sweep.name}: no trial gives the metric {sweep.metric}. {hint}"
            )
    return trials


def trial_key(root: Path, trial: Trial) -> str:
    """Changes with the trial's settings and with its data."""
    config = load_config(unchanged_params(root), trial.overrides)
    left_out: dict[str, Any] = {"runtime": True, "promotion": True}
    for section, keys in _NEWER_KEYS.items():
        own = getattr(config, section)
        left_out[section] = {
            k for k in keys if getattr(own, k) == type(own).model_fields[k].default
        }
    facts = [config.model_dump_json(exclude=left_out)]
    places: list[tuple[str, SourceConfig]] = [(config.data.path, config.data)]
    places += [(t.data, t.reading or SourceConfig()) for t in config.evaluate.values()]
    for path, options in places:
        # What a stage makes follows from the settings.
        if not any(Path(path).is_relative_to(made) for made in (layout.ARTIFACTS, layout.SCENES)):
            facts.append(fingerprint(path, options))
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


def by_setting(trials: list[dict[str, Any]]) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {}
    for trial in trials:
        own = values.setdefault(trial["setting"], [])
        if trial["value"] is not None and math.isfinite(trial["value"]):
            own.append(trial["value"])
    return values


def best_trial(trials: list[dict[str, Any]], metric: str) -> dict[str, Any] | None:
    """The first seed of the best setting: the best seed would be luck, which does not last."""
    sign, values = 1 if higher_is_better(metric) else -1, by_setting(trials)
    scored = [trial for trial in trials if trial.get("value") in values[trial["setting"]]]
    return max(scored, key=lambda trial: sign * fmean(values[trial["setting"]]), default=None)


def summary(results: dict[str, Any]) -> str:
    rows = [["setting", results["metric"], "trials"]]
    for setting, values in by_setting(results["trials"]).items():
        spread = f" ± {stdev(values):.2g}" if len(values) > 1 else ""
        own = [trial for trial in results["trials"] if trial["setting"] == setting]
        states = ", ".join(f"v{t['version']}" if "version" in t else "failed" for t in own)
        rows.append([setting, f"{fmean(values):.4g}{spread}" if values else "", states])
    best = f"\n\nThe best is now the candidate: {results['best']}." if results["best"] else ""
    return table(rows) + best
