"""The predict, index and monitor flows."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prefect import flow

from capsight.flows import events
from capsight.flows.deployed import announce
from capsight.flows.support import (
    Retries,
    fail_on_user_error,
    publish_summary,
    result_of,
    run_route,
    run_task,
    set_flags,
)
from capsight.pipeline.overrides import current_config
from capsight.pipeline.paths import WorkspacePaths
from capsight.reporting.markdown import as_markdown
from capsight.utils.subprocesses import Command

_WHERE_IMAGES_ARE = {"files", "format", "images", "image_column"}


@flow(name="predict-flow", persist_result=False)
@fail_on_user_error
def predict_flow(
    source: str,
    out: str,
    model: str | None = None,
    caption: bool = False,
    label: bool = False,
    labels: list[str] | None = None,
    replace: bool = False,
    ray: bool = False,
    reading: dict[str, Any] | None = None,
    retries: Retries = 3,
) -> dict[str, Any]:
    """Writes Parquet rows for a source's new and changed images.

    Args:
        source: A folder of images or a dataset, by its path or URL.
        out: A folder for the Parquet files.
        model: A registry address or a bundle folder. By default, the champion.
        caption: Add each image's caption.
        label: Add a classifier's own class.
        labels: Add the likeliest of these.
        replace: Discard rows that another model wrote.
        ray: Predict on Ray.
        reading: Values of the section `data` that say how to read the source.
        retries: After a transient error, such as a server that is down.
    """
    switches = {"caption": caption, "label": label, "replace": replace, "ray": ray}
    flags = [f"--out={out}", *(f"--{name}" for name, is_on in switches.items() if is_on)]
    if labels:
        flags.append("--labels=" + ",".join('"' + own.replace('"', '""') + '"' for own in labels))
    done = _command("predict", model, source, reading, flags, retries)
    announce("predicted", f"{done['predicted']:,} of {done['images']:,} images were new or changed")
    return done


@flow(name="index-flow", persist_result=False)
@fail_on_user_error
def index_flow(
    source: str | None = None,
    out: str = "index",
    model: str | None = None,
    ray: bool = False,
    reading: dict[str, Any] | None = None,
    retries: Retries = 3,
) -> dict[str, Any]:
    """Brings an index up to date with its source and its model.

    Args:
        source: A folder of images or a dataset. By default, data.path.
        out: The index's folder.
        model: A registry address or a bundle folder. By default, the champion.
        ray: Embed on Ray.
        reading: Values of the section `data` that say how to read the source.
        retries: After a transient error, such as a server that is down.
    """
    if source is None:
        data = current_config(WorkspacePaths.find(Path()), None).data
        source = data.path
        reading = data.model_dump(mode="json", include=_WHERE_IMAGES_ARE, exclude_defaults=True) | (
            reading or {}
        )
    done = _command("index", model, source, reading, [f"--out={out}", *["--ray"] * ray], retries)
    announce("indexed", f"{done['out']} has {done['images']:,} images by {done['model']}")
    return done


@flow(name="monitor-flow", persist_result=False)
@fail_on_user_error
def monitor_flow(
    source: str,
    model: str | None = None,
    alpha: float = 0.01,
    reading: dict[str, Any] | None = None,
    retries: Retries = 3,
) -> dict[str, Any]:
    """Emits capsight.drift.detected if images have drifted from a model's data.

    Args:
        source: A folder of images or a dataset, by its path or URL.
        model: A registry address. By default, the champion.
        alpha: The share of false alarms.
        reading: Values of the section `data` that say how to read the source.
        retries: After a transient error, such as a server that is down.
    """
    found = _command("monitor", model, source, reading, [f"--alpha={alpha}"], retries)
    verdict = "have drifted" if found["drifted"] else "show no drift"
    subject = f"{found['tested']:,} new images {verdict} from the data of {found['model']}"
    message = f"{subject}: p = {found['p_value']:.4f}."
    publish_summary(
        WorkspacePaths.find(Path()),
        "monitor",
        as_markdown(message),
        {"The report": run_route(found)},
    )
    if found["drifted"]:
        events.emit(
            events.DRIFT_DETECTED, message=message, model=found["model"], p_value=found["p_value"]
        )
    announce("monitored", message)
    return found


def _command(
    name: str,
    model: str | None,
    source: str,
    reading: Mapping[str, Any] | None,
    flags: list[str],
    retries: int,
) -> dict[str, Any]:
    paths = WorkspacePaths.find(Path())
    model = model or f"models:/{current_config(paths, None).registry.name}@champion"
    words = ["capsight", name, "--json", *flags, *set_flags(reading), "--", model, source]
    return json.loads(
        result_of(run_task(name, Command(words, paths.root, has_result=True).run, retries))
    )
