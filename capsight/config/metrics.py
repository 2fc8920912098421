"""What a task says about its metrics, so that nobody guesses from a name."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

Direction = Literal["higher", "lower"]


class Metric(NamedTuple):
    pattern: str
    """The metric's name, or a pattern for several. `NAME_low` and `NAME_high` are its interval."""
    better: Direction
    headline: str = ""
    r"""The metric's name for people, if it is shown first. `\1` is the pattern's group."""
    is_share: bool = False
    """Shown in per cent."""
    is_fallback: bool = False
    """A headline only where the task gave no other."""
    is_loss: bool = False
    """Whether it compares only under one vocabulary and objective."""
    hidden_by: str = ""
    """A metric beside which it is no headline."""
    is_guarded: bool = False
    """Whether, besides the main metric, no choice of weights and no promotion may lose on it."""

    def behind(self, theirs: float, score: float) -> float:
        """The amount by which `score` is worse than `theirs`."""
        return theirs - score if self.better == "higher" else score - theirs


LOSSES = (
    Metric("loss", "lower", "loss", is_fallback=True, is_loss=True),
    Metric("loss_.+", "lower", is_loss=True),
)
ACCURACIES = (
    Metric("top1", "higher", "top-1", is_share=True),
    Metric("(top[15]|mean_per_class)(_low|_high)?(_untrained)?", "higher"),
)
TRAINING = (
    *LOSSES,
    *ACCURACIES,
    Metric("images_per_second", "higher"),
    Metric("gradient_norm|seconds_saving", "lower"),
)
"""The metrics under `train/` and `val/`."""


START_SUFFIX = "_start"
"""The ending of a metric of the model that a run started from."""


def starting_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """The starting model's metrics, under their plain names."""
    return {
        name.removesuffix(START_SUFFIX): value
        for name, value in metrics.items()
        if name.endswith(START_SUFFIX)
    }


def declared(metrics: Sequence[Metric], name: str) -> Metric | None:
    spellings = (name, re.sub(f"(_low|_high)?({START_SUFFIX})?$", "", name))
    return next(
        (m for spelling in spellings for m in metrics if re.fullmatch(m.pattern, spelling)), None
    )


def headline_metrics(metrics: Sequence[Metric], names: Collection[str]) -> dict[str, Metric]:
    """The metrics to show, the main one first. A numbered series gives its last and first."""
    found: dict[str, Metric] = {}
    for metric in metrics:
        if metric.headline and not (metric.is_fallback and found) and metric.hidden_by not in found:
            series = sorted(names, key=lambda name: (len(name), name))
            matches = [match for name in series if (match := re.fullmatch(metric.pattern, name))]
            for match in matches[-1:] + matches[:1]:
                found[match[0]] = metric._replace(headline=match.expand(metric.headline))
    return found


def main_metric(metrics: Sequence[Metric], names: Collection[str]) -> tuple[str, Metric] | None:
    return next(iter(headline_metrics(metrics, names).items()), None)
