"""The few metrics of a task that a person reads first."""

from collections.abc import Mapping, Sequence

from capsight.config.metrics import Metric, headline_metrics, starting_metrics
from capsight.config.sections.tasks import Declared
from capsight.reporting.markdown import table


def headlines(declared: Sequence[Metric], metrics: Mapping[str, float]) -> dict[str, str]:
    """The headline metrics by their display names, each with any 95% interval."""
    shown = {}
    for key, metric in headline_metrics(declared, metrics).items():
        scale, digits, unit = (100, 1, "%") if metric.is_share else (1, 3, "")
        value, *ends = (
            f"{scale * metrics[k]:.{digits}f}"
            for k in (key, f"{key}_low", f"{key}_high")
            if k in metrics
        )
        shown[metric.headline] = value + unit + (" ({} to {})".format(*ends) if ends else "")
    return shown


def beside_start(declared: Sequence[Metric], metrics: Mapping[str, float]) -> dict[str, str]:
    """The headline metrics, each with the starting model's score where it has one."""
    start = headlines(declared, starting_metrics(metrics))
    return {
        name: f"{value}; the starting model {start[name]}" if name in start else value
        for name, value in headlines(declared, metrics).items()
    }


def markdown_table(
    declared: Declared, results: Mapping[str, Mapping[str, Mapping[str, float]]]
) -> str:
    """A column for each model, from metrics by model and task."""
    rows: dict[str, dict[str, str]] = {}
    for model, tasks in results.items():
        for task, metrics in tasks.items():
            for name, value in headlines(declared[task], metrics).items():
                rows.setdefault(f"{task}, {name}", {})[model] = value
    lines = [
        [name, *(by_model.get(model, "") for model in results)] for name, by_model in rows.items()
    ]
    return table([["", *results], *lines])
