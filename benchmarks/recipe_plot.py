"""Time to quality, as a plot and a table, from the confirm.json of recipe.py.

python benchmarks/recipe_plot.py PLOT.png RESULTS.json...
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from capsight.reporting.markdown import table
from capsight.utils.files import read_json

Trials = list[dict[str, Any]]
_COLOURS = {"published": "#0072b2", "fast": "#d55e00", "blind": "#777777"}
_SCORES = {"captions/cider_d": "CIDEr-D", "cifar10/top1": "CIFAR-10 probe, %"}
_UNTRAINED = "cifar10/top1_untrained"


def by_recipe(files: list[Path]) -> dict[str, Trials]:
    recipes = defaultdict(list)
    for trial in (trial for path in files for trial in read_json(path).values()):
        minutes, loss = trial["curve"][-1]
        percentages = {key: 100 * value for key, value in trial.items() if "top1" in key}
        recipes[trial["setting"]].append(trial | percentages | {"minutes": minutes, "loss": loss})
    return {name: recipes[name] for name in _COLOURS if name in recipes}


def untrained_probes(recipes: dict[str, Trials]) -> list[float]:
    return [trial[_UNTRAINED] for item in recipes.values() for trial in item if _UNTRAINED in trial]


def plot(recipes: dict[str, Trials]) -> Figure:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    losses, *scores = figure.subplots(1, 3, sharex=True, width_ratios=[3, 2, 2])
    for name, trials in recipes.items():
        style: dict[str, Any] = {"color": _COLOURS[name], "marker": "o", "markersize": 4}
        for trial in trials:
            label = name if trial is trials[0] else None
            losses.plot(*zip(*trial["curve"], strict=True), label=label, linewidth=1, **style)
            for axes, key in zip(scores, _SCORES, strict=True):
                if key in trial:
                    mean, low, high = (trial[key + end] for end in ("", "_low", "_high"))
                    interval = [[mean - low], [high - mean]]
                    axes.errorbar(trial["minutes"], mean, interval, alpha=0.7, **style)
    if untrained := untrained_probes(recipes):
        scores[1].axhline(fmean(untrained), color="black", linestyle=":")
        scores[1].annotate("untrained", (0, fmean(untrained)), (4, 4), textcoords="offset points")
    for axes, title in zip([losses, *scores], ["validation loss", *_SCORES.values()], strict=True):
        axes.set(title=title, xlabel="minutes of training on one core")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    losses.legend(frameon=False)
    return figure


def spread(values: list[float], digits: int) -> str:
    if not values:
        return ""
    mean, low, high = (f"{reduce(values):.{digits}f}" for reduce in (fmean, min, max))
    return f"{mean} ({low} to {high})" if len(values) > 1 else mean


def summary(recipes: dict[str, Trials]) -> str:
    columns = {"minutes": 1, "loss": 3, "captions/cider_d": 3, "cifar10/top1": 1}
    rows = [
        [name, str(len(trials))]
        + [spread([t[key] for t in trials if key in t], digits) for key, digits in columns.items()]
        for name, trials in recipes.items()
    ]
    untrained = untrained_probes(recipes)
    rows.append(["untrained", str(len(untrained)), "", "", "", spread(untrained, 1)])
    return table([["recipe", "seeds", "minutes", "validation loss", *_SCORES.values()], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    arguments = parser.parse_args()
    recipes = by_recipe(arguments.results)
    plot(recipes).savefig(arguments.plot, dpi=100)
    print(summary(recipes))


if __name__ == "__main__":
    main()
