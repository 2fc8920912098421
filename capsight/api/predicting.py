"""Predicts a source into Parquet files, or into an index."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsight.api.results import Predictions
from capsight.config.documents import flatten
from capsight.config.sections.data import ImagesOnly, is_url
from capsight.config.validation import validate_as
from capsight.errors import CapsightError, printable
from capsight.inference.joint_space import text_embeddings
from capsight.prediction import parquet_store
from capsight.prediction.on_ray import rows_on_ray
from capsight.prediction.rows import Asked, Predictor
from capsight.prediction.sources import Images, open_images
from capsight.prediction.updating import Counts, Predict, update
from capsight.search import index
from capsight.search.sample_texts import SHORT_TEXTS
from capsight.tracking.model_uri import Identified
from capsight.utils.locks import waiting_for
from capsight.utils.secrets import without_secrets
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
    return without_secrets(source) if is_url(source) else _absolute(source)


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
        facts = json.loads(json.dumps(facts))
        if replace and (differing := store.differences(facts)):
            # Another source's names say nothing about this one's images.
            earlier = () if "source" in differing else (i for i, stamp, _ in store.known() if stamp)
            counts = update(store.replacement(facts), images, rows, report, earlier)
            _check_replacement(source, out, counts)
            store.take_replacement()
        else:
            store.claim(facts)
            had_rows = any(stamp for _, stamp, _ in store.known())
            counts = update(store, images, rows, report)
            if had_rows:
                _check_readable(source, counts)
    return _result(model, source, out, counts, report)


def keep_index(
    model: Identified, source: str, images: Images, out: Path, rows: Predict, report: Report
) -> Predictions:
    bundle, network = model.bundle, model.bundle.network
    width = network.contrastive.width if network.embeds_text else network.pooled_size

    def text_queries() -> NDArray[np.float32] | None:
        return text_embeddings(bundle, SHORT_TEXTS).numpy() if network.embeds_text else None

    with _folder(out, index.HEADER, index.LOCK, report), index.explained_damage(out):
        index.check_source(out, shown(source), str(images.root))
        store = index.IndexStore(out, model.digest, width)
        counts = update(store, images, rows, report, store.replaced())
        if store.is_replacement:
            _check_replacement(source, out, counts)
        _check_readable(source, counts)
        facts = {"model": model.name, "source": shown(source), "root": str(images.root)}
        store.finish(facts, report, text_queries)
    return _result(model, source, out, counts, report)


def _check_readable(source: str, counts: Counts) -> None:
    if not counts.readable:
        raise CapsightError(
            f"No image of {shown(source)} could be read, so nothing was removed. Check the path, "
            "and that its disk is mounted. `capsight predict` into a new folder lists the causes."
        )


def _check_replacement(source: str, out: Path, counts: Counts) -> None:
    _check_readable(source, counts)
    if counts.kept:
        raise CapsightError(
            f"{counts.kept:,} images that have rows in {out} could not be reached, such as "
            f"{printable(counts.first_kept)}, so those rows were not replaced. Make them readable "
            "and run this again, which resumes, or give another --out."
        )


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


def _result(
    model: Identified, source: str, out: Path, counts: Counts, report: Report
) -> Predictions:
    if not counts.images:
        raise CapsightError(f"{shown(source)} holds no images. Check the path.")
    if counts.kept:
        report(
            f"warning: {counts.kept:,} images could not be reached, such as "
            f"{printable(counts.first_kept)}, and keep their earlier rows. If you deleted them, "
            "delete their empty folder too, or their lines in the table."
        )
    names = ("images", "predicted", "failed", "unchanged", "removed")
    return Predictions(str(out), model.name, model.digest, **{n: getattr(counts, n) for n in names})
