"""The few metrics of a task that a person reads first."""

import re
from collections.abc import Mapping

from capsight.reporting.markdown import table

_NAMES = {
    "top1": "top-1",
    "map": "mAP",
    "box_ap": "box AP",
    "mask_ap": "mask AP",
    "cider_d": "CIDEr-D",
    "bleu4": "BLEU-4",
    "image_to_text_r5": "image to text R@5",
    "text_to_image_r5": "text to image R@5",
}
_NOT_SHARES = ("CIDEr-D", "BLEU-4", "loss")


def headline_names(metrics: Mapping[str, float]) -> dict[str, str]:
    """Their keys, the main one first, with their names for people."""
    names = {key: name for key, name in _NAMES.items() if key in metrics}
    shots = sorted(
        (key for key in metrics if re.fullmatch(r"top1_at_\d+", key)), key=lambda k: (len(k), k)
    )
    names |= {key: f"{key.rpartition('_')[2]}-shot" for key in shots[-1:] + shots[:1]}
    return names or ({"box_ap50": "box AP50"} if "box_ap50" in metrics else {"loss": "loss"})


def headlines(metrics: Mapping[str, float]) -> dict[str, str]:
    """By their names for people; each with its 95% interval, if it has one."""
    names = {key: name for key, name in headline_names(metrics).items() if key in metrics}
    shown = {}
    for key, name in names.items():
        scale, digits, unit = (1, 3, "") if name in _NOT_SHARES else (100, 1, "%")
        value, *ends = (
            f"{scale * metrics[k]:.{digits}f}"
            for k in (key, f"{key}_low", f"{key}_high")
            if k in metrics
        )
        shown[name] = value + unit + (" ({} to {})".format(*ends) if ends else "")
    return shown


def markdown_table(results: Mapping[str, Mapping[str, Mapping[str, float]]]) -> str:
    """A column for each model, from metrics by model and task."""
    rows: dict[str, dict[str, str]] = {}
    for model, tasks in results.items():
        for task, metrics in tasks.items():
            for name, value in headlines(metrics).items():
                rows.setdefault(f"{task}, {name}", {})[model] = value
    lines = [[name, *(own.get(model, "") for model in results)] for name, own in rows.items()]
    return table([["", *results], *lines])
