"""A comparison as one page that needs nothing else."""

import base64
import io
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from mlflow import MlflowClient

from capsight.config.metrics import headline_metrics
from capsight.evaluation.caption_samples import SAMPLES_FILE
from capsight.release.comparison import Entry, RunComparison
from capsight.reporting.pages import write_page
from capsight.tracking.runs import downloaded
from capsight.utils.files import read_json

_CURVES = ("train/loss", "val/loss", "val/top1", "lr/backbone")
_PANELS_IN_A_ROW = 3


def write_comparison(client: MlflowClient, comparison: RunComparison, path: Path) -> None:
    write_page(
        path,
        "comparison",
        names=[entry.name for entry in comparison.entries],
        warnings=comparison.warnings(),
        verdicts=comparison.said,
        parameters=comparison.differing_parameters(),
        data=comparison.data,
        metrics=comparison.headline_metrics(),
        curves=_curves(client, comparison),
        intervals=_intervals(comparison),
        samples=_samples(client, comparison),
    )


def _panels(titles: list[str], height: float) -> tuple[Figure, list[Axes]]:
    rows, columns = -(-len(titles) // _PANELS_IN_A_ROW), min(len(titles), _PANELS_IN_A_ROW)
    figure = Figure((1.5 + 3.2 * columns, height * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, place + 1) for place in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, fontsize=11, parse_math=False)
        axes.grid(alpha=0.3)
    return figure, panels


def _embedded(figure: Figure) -> str:
    encoded = io.BytesIO()
    figure.savefig(encoded, format="png", dpi=100)
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _curves(client: MlflowClient, comparison: RunComparison) -> str:
    entries = comparison.entries
    names = [name for name in _CURVES if any(name in e.metrics for e in entries)]
    if not names:
        return ""
    figure, panels = _panels(names, 3.2)
    for axes, name in zip(panels, names, strict=True):
        for number, entry in enumerate(entries):
            points = client.get_metric_history(entry.run_id, name) if entry.run_id else []
            history = sorted((point.step, point.value) for point in points)
            marker = "o" if len(history) < 15 else ""
            axes.plot(
                [s for s, _ in history],
                [v for _, v in history],
                f"C{number % 10}",
                marker=marker,
                ms=3,
            )
        axes.set_xlabel("step")
    legend = figure.legend(
        panels[0].lines, [e.name[:60] for e in entries], loc="outside lower center", ncols=2
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.set_figheight(figure.get_figheight() + 0.15 * len(entries))
    return _embedded(figure)


def _intervals(comparison: RunComparison) -> str:
    entries = comparison.entries
    shown = {
        (task, key): f"{task}, {metric.headline}"
        for entry in entries
        for task, metrics in entry.scores.items()
        for key, metric in headline_metrics(entry.declared(task), metrics).items()
        if f"{key}_low" in metrics
    }
    if not shown:
        return ""
    figure, panels = _panels(list(shown.values()), 0.9 + 0.3 * len(entries))
    for place, (axes, (task, key)) in enumerate(zip(panels, shown, strict=True)):
        for row, entry in enumerate(entries):
            task_scores, colour = entry.scores.get(task, {}), f"C{row % 10}"
            if key in task_scores:
                ends = [
                    task_scores.get(f"{key}_{end}", task_scores[key]) for end in ("low", "high")
                ]
                axes.plot(ends, [row, row], colour)
                axes.plot(task_scores[key], row, "o", color=colour)
        labels = [e.name[:40] if place % _PANELS_IN_A_ROW == 0 else "" for e in entries]
        axes.set_yticks(range(len(entries)), labels, parse_math=False, fontsize=9)
        axes.set_ylim(len(entries) - 0.5, -0.5)
    return _embedded(figure)


def _samples(client: MlflowClient, comparison: RunComparison) -> list[dict[str, Any]]:
    """The runs' captions by picture, since one name may be two images in two datasets."""
    samples: dict[str, dict[str, Any]] = {}
    for entry in comparison.entries:
        for sample in _stored_samples(client, entry):
            shown = samples.setdefault(sample["jpeg"], sample | {"said": {}})
            shown["said"][entry.name] = sample["caption"]
    return list(samples.values())


def _stored_samples(client: MlflowClient, entry: Entry) -> list[dict[str, Any]]:
    """The samples of the run's first task that has any."""
    for task in entry.scores:
        with downloaded(client, entry.run_id, f"eval/{task}/{SAMPLES_FILE}") as path:
            if path:
                return read_json(path)
    return []
