"""Predicts a source into Parquet files, or into an index."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from capsight.api.results import Predictions
from capsight.config.documents import flatten
from capsight.config.sections.data import ImagesOnly, is_url
from capsight.config.validation import validate_as
from capsight.errors import CapsightError
from capsight.prediction import index, parquet_store
from capsight.prediction.on_ray import rows_on_ray
from capsight.prediction.predictor import Asked, Predictor
from capsight.prediction.sources import Images, open_images
from capsight.prediction.updating import Counts, Predict, update
from capsight.tracking.model_uri import Identified
from capsight.utils.locks import waiting_for
from capsight.utils.secrets import without_credentials
from capsight.utils.terminal import Report


def open_source_images(source: str, reading: Mapping[str, Any] | None) -> Images:
    """`reading` has keys of the section `data`, with or without that prefix."""
    given = {key.removeprefix("data."): own for key, own in flatten(reading or {}).items()}
    config = validate_as(ImagesOnly, given, "The source's settings")
    if config.images and not is_url(config.images):
        config = config.model_copy(update={"images": _absolute(config.images)})
    return open_images(_absolute(source), config)


def _absolute(place: str) -> str:
    return place if is_url(place) else os.path.abspath(os.path.expanduser(place))


def shown(source: str) -> str:
    """Without a signed URL's query."""
    return without_credentials(source) if is_url(source) else _absolute(source)


def predictor_for(
    model: Identified, asked: Asked, device: str, batch_size: int, ray: bool | str
) -> Predict:
    # Made in any case, since it refuses what this model cannot do.
    here = Predictor(model.bundle, asked, "cpu" if ray else device, batch_size)
    if not ray:
        return here.rows
    address = ray if isinstance(ray, str) else None
    return partial(
        rows_on_ray,
        bundle=model.bundle,
        asked=asked,
        device=device,
        batch_size=batch_size,
        address=address,
    )


def predict(
    model: Identified,
    source: str,
    images: Images,
    out: Path,
    asked: Asked,
    rows: Predict,
    replace: bool,
    report: Report,
) -> Predictions:
    settings = asdict(asked) | {"decoding": asked.decoding and asked.decoding.model_dump()}
    facts = {"model_digest": model.digest, "source": shown(source), "settings": settings}
    constants = {"model": model.name, "model_version": model.version, "model_digest": model.digest}
    with _folder(out, parquet_store.HEADER, parquet_store.LOCK, report):
        store = parquet_store.ParquetStore(out, asked, constants)
        store.claim(json.loads(json.dumps(facts)), replace)
        counts = update(store, images.items, rows, report, follows_deletions=False)
    return _result(model, source, out, counts)


def keep_index(
    model: Identified, source: str, images: Images, out: Path, rows: Predict, report: Report
) -> Predictions:
    network = model.bundle.network
    width = network.contrastive.width if network.embeds_text else network.pooled_size
    with _folder(out, index.HEADER, index.LOCK, report):
        index.check_source(out, shown(source))
        store = index.IndexStore(out, model.digest, width)
        result = _result(
            model, source, out, update(store, images.items, rows, report, follows_deletions=True)
        )
        if not len(store):
            raise CapsightError(
                f"No image of {shown(source)} could be read. `capsight predict` says why."
            )
        store.finish(
            {"model": model.name, "source": shown(source), "root": str(images.root)}, report
        )
    return result


@contextmanager
def _folder(out: Path, header: str, lock: str, report: Report) -> Iterator[None]:
    is_foreign = out.is_file() or (
        not (out / header).exists()
        and any(own.name != lock and not own.name.startswith(".") for own in out.glob("*"))
    )
    if is_foreign:
        raise CapsightError(f"{out} holds other files. Give --out a new or empty folder.")
    with waiting_for(out / lock, report, f"another process that writes to {out}"):
        yield


def _result(model: Identified, source: str, out: Path, counts: Counts) -> Predictions:
    if not counts.images:
        raise CapsightError(f"{shown(source)} holds no images. Check the path.")
    return Predictions(
        str(out), model.name, model.digest, unchanged=counts.unchanged, **asdict(counts)
    )
