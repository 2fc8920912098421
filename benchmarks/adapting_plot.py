"""Mean recall against time: the preset `search` and a plain fine-tune, from adapting.py's results.

python benchmarks/adapting_plot.py PLOT.png RESULTS.json
"""

import argparse
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from capsight.utils.files import read_json


def plot(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes, start = (
        figure.subplots(),
        100 * results["search"]["evaluate"]["retrieval"]["mean_recall_start"],
    )
    runs = {
        "capsight run, first time": ("search", "#d55e00"),
        "a second trial, on cached features": ("second_trial", "#e69f00"),
    }
    series = {
        label: (
            [results[part]["evaluate"]["retrieval"] | {"seconds": results[part]["seconds"]}],
            colour,
        )
        for label, (part, colour) in runs.items()
    }
    series["plain fine-tune, by epoch (training alone)"] = (results["finetune"]["curve"], "#0072b2")
    for label, (points, colour) in series.items():
        mean, low, high = (
            [100 * point[f"mean_recall{end}"] for point in points] for end in ("", "_low", "_high")
        )
        margins = [
            [abs(value - end) for value, end in zip(mean, ends, strict=True)]
            for ends in (low, high)
        ]
        minutes = [point["seconds"] / 60 for point in points]
        axes.errorbar(minutes, mean, margins, color=colour, marker="o", capsize=3, label=label)
    axes.axhline(start, color="black", linestyle=":", label="SigLIP 2 as published")
    axes.set(xlabel="minutes", ylabel="mean recall, %", xlim=0, ylim=start - 14)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize=9)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path)
    parser.add_argument("results", type=Path)
    arguments = parser.parse_args()
    plot(read_json(arguments.results)).savefig(arguments.plot, dpi=110)
