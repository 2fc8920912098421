"""Compares a source's images with a model's reference sample, and records what came of it."""

import hashlib
import heapq
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capsight.api.predicting import BatchJob
from capsight.api.results import Monitoring
from capsight.data.images import open_image
from capsight.data.io.locations import image_bytes
from capsight.data.samples import stable_fraction
from capsight.errors import CapsightError
from capsight.inference.predictor import BATCH_SIZE, PredictionRequest
from capsight.prediction import drift
from capsight.prediction.rows import PendingImage
from capsight.prediction.sources import Item
from capsight.reporting.pages import write_page
from capsight.tracking.address import StoreAddress
from capsight.tracking.model_uri import Identified
from capsight.utils.files import write_atomically
from capsight.utils.vectors import Vectors

_SHOWN = 24


class DriftSample(NamedTuple):
    items: list[Item]
    features: Vectors
    total: int


def sample_of(job: BatchJob, device: str) -> DriftSample:
    """The images are chosen by name alone, so that the same source gives the same answer."""
    total = 0

    def counted() -> Iterator[Item]:
        nonlocal total
        for total, item in enumerate(job.images.items, 1):  # noqa: B007
            yield item

    chosen = heapq.nsmallest(
        drift.MOST_IMAGES, counted(), key=lambda item: stable_fraction(item.name)
    )
    job.report(f"Embedding {len(chosen):,} of the {total:,} images of {job.source}")
    rows = job.rows(PredictionRequest(pooled=True), device, BATCH_SIZE)(map(PendingImage, chosen))
    read = [
        (item, row["embedding"])
        for item, row in zip(chosen, rows, strict=True)
        if "error" not in row
    ]
    if len(read) < len(chosen):
        job.report(f"warning: {len(chosen) - len(read):,} of them could not be read.")
    if len(read) < drift.FEWEST_IMAGES:
        raise CapsightError(
            f"{job.source} has {len(read)} readable images, "
            f"and the test needs {drift.FEWEST_IMAGES}. Gather more."
        )
    return DriftSample(
        [item for item, _ in read], np.stack([embedding for _, embedding in read]), total
    )


def reference_of(model: Identified, store: StoreAddress) -> Vectors:
    if model.run_id:
        from capsight.tracking.monitoring import stored_reference
        from capsight.tracking.store import open_store

        with open_store(store) as client:
            if (found := stored_reference(client, model.run_id, model.digest)) is not None:
                return found
    raise CapsightError(
        f"{model.name} has no reference sample: only a run's final model gets one, as it is "
        "registered. Give --reference, with images like those that it was trained on."
    )


def monitor(
    job: BatchJob,
    reference: Vectors,
    device: str,
    alpha: float,
    out: Path | None,
    record: tuple[StoreAddress, str] | None,
) -> Monitoring:
    """`record` is the store and the experiment to log to."""
    model, new = job.model, sample_of(job, device)
    found = drift.two_sample_test(reference, new.features)
    distances, usual = drift.unfamiliarity(reference, new.features)
    strangest = [(new.items[at], float(distances[at])) for at in np.argsort(-distances)[:_SHOWN]]
    facts: dict[str, Any] = {
        "drifted": found.p_value <= alpha,
        **found._asdict(),
        "alpha": alpha,
        "model": model.name,
    }
    facts |= {"images": new.total, "tested": len(new.items), "reference_images": len(reference)}
    ids: dict[str, Any] = {"run_id": None, "experiment_id": None}
    with tempfile.TemporaryDirectory() as scratch:
        pictures = ((_opened(item, model), item.name, distance) for item, distance in strangest)
        write_page(
            page := Path(scratch, "drift.html"),
            "drift",
            **facts,
            source=job.source,
            usual=usual,
            pictures=pictures,
        )
        if out:
            write_atomically(out, page.read_bytes())
            job.report(f"Report: {out}")
        if record:
            ids = _log(job, new, facts, page.parent, *record)
    listed = [{"image": item.name, "distance": distance} for item, distance in strangest]
    return Monitoring(**facts, **ids, least_familiar=listed)


def _opened(item: Item, model: Identified) -> Any:
    assert item.image
    content = image_bytes(item.image)
    return open_image(content, item.name, model.bundle.preprocessing.pixel_range)


def _log(
    job: BatchJob,
    new: DriftSample,
    facts: dict[str, Any],
    pages: Path,
    store: StoreAddress,
    experiment: str,
) -> dict[str, Any]:
    from capsight.tracking.datasets import dataset
    from capsight.tracking.monitoring import log_drift
    from capsight.tracking.store import open_experiment

    data = dataset(job.source, hashlib.sha256(new.features.tobytes()).hexdigest()[:32])
    parameters = {"model": job.model.name, "source": job.source, "alpha": str(facts["alpha"])}
    metrics = {key: float(facts[key]) for key in ("drifted", "p_value", "mmd", "images")}
    with open_experiment(store, experiment) as (client, experiment_id):
        run_id = log_drift(
            client, experiment_id, parameters, metrics, job.model.model_id, data, pages
        )
    return {"run_id": run_id, "experiment_id": experiment_id}
