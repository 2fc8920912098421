"""Accuracy, per-class results and the confusion plot."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from capsight.evaluation.evaluator import Baseline
from capsight.evaluation.metrics.bootstrap import SampleMean, mean_with_interval
from capsight.utils.files import write_json

_MOST_PLOTTED, _MOST_WITH_NUMBERS = 40, 12

Ids = NDArray[np.int64]


def best_five(scores: Tensor) -> Ids:
    """The five best classes. Of equal scores the first class wins, whichever is right."""
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :5].cpu().numpy().copy()


def commonest_class(labels: Sequence[Sequence[int]]) -> Baseline:
    """The accuracy of always naming one class."""
    first = np.array([image[0] for image in labels])
    return Baseline(
        "always naming the commonest class", SampleMean.of(first == np.bincount(first).argmax())
    )


def class_metrics(
    guesses: Ids, labels: Ids, classes: Sequence[str], folder: Path | None
) -> dict[str, float]:
    hits = guesses == labels[:, None]
    images, right, named = (
        np.bincount(ids, minlength=len(classes))
        for ids in (labels, labels[hits[:, 0]], guesses[:, 0])
    )
    if folder:
        rows = [
            {
                "class": name,
                "images": int(images[place]),
                "top1": right[place] / images[place] if images[place] else None,
                "precision": right[place] / named[place] if named[place] else None,
            }
            for place, name in enumerate(classes)
        ]
        write_json(folder / "per_class.json", rows)
        _plot_confusion(guesses[:, 0], labels, classes, folder / "confusion.png")
    return {
        **mean_with_interval("top1", hits[:, 0]),
        **mean_with_interval("top5", hits.any(axis=1)),
        "mean_per_class": float((right[images > 0] / images[images > 0]).mean()),
    }


def _plot_confusion(guesses: Ids, labels: Ids, classes: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    errors = np.bincount(labels[guesses != labels], minlength=len(classes))
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MOST_PLOTTED])
    counts = np.array([np.bincount(guesses[labels == c], minlength=len(classes)) for c in shown])
    shares = 100 * counts[:, shown] / np.maximum(1, counts.sum(axis=1, keepdims=True))

    side = max(5, 2.5 + 0.22 * len(shown), 0.6 * min(len(shown), _MOST_WITH_NUMBERS))
    figure = Figure((side + 1, side), layout="constrained")
    axes, names = figure.subplots(), [classes[c][:24] for c in shown]
    figure.colorbar(axes.imshow(shares, "Blues", vmin=0, vmax=100), label="% of the true class")
    # A class called $x$ is not a formula.
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    title = f"The {len(shown)} classes with most errors" if len(shown) < len(classes) else ""
    axes.set(xlabel="predicted", ylabel="true", title=title)
    if len(shown) <= _MOST_WITH_NUMBERS:
        for (row, column), share in np.ndenumerate(shares):
            colour = "white" if share > 55 else "black"
            axes.text(column, row, f"{share:.0f}", ha="center", va="center", color=colour)
    figure.savefig(path, dpi=100)
