"""`capsight predict`, `index` and `monitor`."""

from argparse import Namespace
from typing import Any

from capsight.api.results import Predictions
from capsight.api.session import Session
from capsight.cli.model_commands import parse_labels
from capsight.cli.output import show
from capsight.config.documents import parse_assignments
from capsight.utils.process import tune_allocator
from capsight.utils.terminal import report


def _options(arguments: Namespace, *names: str) -> dict[str, Any]:
    tune_allocator()
    flags = {key: own for key in ("images", "image_column") if (own := getattr(arguments, key))}
    given = {
        name: getattr(arguments, name) for name in ("model", "source", "out", "device", *names)
    }
    return given | {"reading": parse_assignments(arguments.set) | flags}


def _summary(done: Predictions) -> str:
    counts = {
        "predicted": done.predicted,
        "unchanged": done.unchanged,
        "unreadable": done.failed,
        "removed": done.removed,
    }
    listed = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return f"{done.images:,} images by {done.model} in {done.out}: {listed}."


def run_predict(arguments: Namespace) -> None:
    options = _options(
        arguments, "caption", "beam_size", "prompt", "label", "replace", "batch_size", "ray"
    )
    labels = parse_labels(arguments.labels or "")
    done = Session.here().predict(**options, labels=labels, templates=arguments.template)
    show(arguments, done.as_json(), _summary(done))


def run_index(arguments: Namespace) -> None:
    done = Session.here().index(**_options(arguments, "batch_size", "ray"))
    show(arguments, done.as_json(), _summary(done))


def run_monitor(arguments: Namespace) -> None:
    found = Session.here().monitor(**_options(arguments, "alpha", "reference"))
    verdict = "These images have drifted" if found.drifted else "No drift was found"
    sizes = f"{found.tested:,} images against {found.reference_images:,} of {found.model}"
    show(arguments, found.as_json(), f"{verdict}: p = {found.p_value:.4f}, for {sizes}.")
    report(f"Report: {arguments.out}")
