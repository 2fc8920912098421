"""The predict, index and monitor flows."""

from pathlib import Path
from typing import Annotated, Any

from capsight.api.parameters import ImageSource, Page
from capsight.api.workspace import Workspace
from capsight.config.loading import load_config
from capsight.config.schema import Config
from capsight.flows import events
from capsight.flows.actions import described_flow, run_action
from capsight.flows.deployed import announce
from capsight.flows.support import Retries, publish_summary, run_route
from capsight.pipeline.paths import WorkspacePaths
from capsight.reporting.markdown import as_markdown

_WHERE_IMAGES_ARE = {"files", "format", "images", "image_column"}


Champion = Annotated[str | None, "an address or a bundle folder; default: the champion"]


def _config() -> Config:
    return load_config(WorkspacePaths.find(Path()).params)


def _or_champion(model: str | None) -> str:
    return model or f"models:/{_config().registry.name}@champion"


@described_flow("predict", Workspace.predict)
def predict_flow(
    source: ImageSource,
    out: Annotated[str, "a folder for the Parquet files"],
    model: Champion = None,
    retries: Retries = 3,
    **options: Any,
) -> dict[str, Any]:
    """Writes Parquet rows for a source's new and changed images."""
    options |= {"model": _or_champion(model), "source": source, "out": out}
    done = run_action(Workspace.predict, retries, **options)
    announce("predicted", f"{done['predicted']:,} of {done['images']:,} images were new or changed")
    return done


@described_flow("index", Workspace.index)
def index_flow(
    source: Annotated[str | None, "a folder of images or a dataset; default: data.path"] = None,
    model: Champion = None,
    retries: Retries = 3,
    **options: Any,
) -> dict[str, Any]:
    """Brings an index up to date with its source and its model."""
    if source is None:
        data = _config().data
        places = data.model_dump(mode="json", include=_WHERE_IMAGES_ARE, exclude_defaults=True)
        source, options["reading"] = data.path, places | (options.get("reading") or {})
    done = run_action(Workspace.index, retries, model=_or_champion(model), source=source, **options)
    announce("indexed", f"{done['out']} has {done['images']:,} images by {done['model']}")
    return done


@described_flow("monitor", Workspace.monitor)
def monitor_flow(
    source: ImageSource,
    model: Champion = None,
    out: Page = "drift.html",
    retries: Retries = 3,
    **options: Any,
) -> dict[str, Any]:
    """Emits capsight.drift.detected if images have drifted from a model's data."""
    options |= {"model": _or_champion(model), "source": source, "out": out}
    found = run_action(Workspace.monitor, retries, **options)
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
