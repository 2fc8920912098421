"""Predicts a source into Parquet files, or into an index."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capsight.api.parameters import Overrides, PathLike
from capsight.api.results import Predictions
from capsight.config.documents import flatten
from capsight.config.sections.data import ImagesOnly, is_url
from capsight.config.validation import validate_as
from capsight.data.records import RECORDS, read_records
from capsight.errors import CapsightError, printable
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.predictor import PredictionRequest, PredictionRow, Predictor
from capsight.inference.sample_texts import SHORT_TEXTS
from capsight.inference.texts import text_embeddings
from capsight.models.family import MissingMethodError
from capsight.prediction import parquet_store
from capsight.prediction.on_ray import rows_on_ray
from capsight.prediction.rows import PendingImage, predicted_rows
from capsight.prediction.source_records import SourceRecords
from capsight.prediction.sources import open_images
from capsight.prediction.updating import Counts, Predict, update
from capsight.search import index
from capsight.tracking.model_uri import Identified
from capsight.utils.files import absolute
from capsight.utils.locks import waiting_for
from capsight.utils.process import tune_allocator
from capsight.utils.secrets import without_secrets
from capsight.utils.terminal import Report


def _absolute(place: str) -> str:
    return place if is_url(place) else str(absolute(place))


class BatchJob:
    """A model, and the images of one source."""

    def __init__(
        self,
        source: PathLike,
        reading: Overrides | None,
        open_model: Callable[[], Identified],
        report: Report,
        cache: FeatureCache,
    ) -> None:
        """`reading` has keys of the section `data`, with or without that prefix."""
        given = {key.removeprefix("data."): value for key, value in flatten(reading or {}).items()}
        config = validate_as(ImagesOnly, given, "The source's settings")
        config = config.model_copy(update={"images": config.images and _absolute(config.images)})
        settings = config.model_dump(mode="json", exclude_defaults=True)
        self._reading = settings | (
            {"images": without_secrets(config.images)} if config.images else {}
        )
        # The source first, so that a wrong one is refused before the model is loaded.
        self.images = open_images(place := _absolute(os.fspath(source)), config)
        self.source = without_secrets(place) if is_url(place) else place
        self.model, self.report, self._cache = open_model(), report, cache

    def rows(
        self, request: PredictionRequest, device: str, batch_size: int, ray: bool | str = False
    ) -> Predict:
        tune_allocator()
        predictor = Predictor(self.model.bundle, "cpu" if ray else device, cache=self._cache)
        predictor.check(request, batch_size)
        if not ray:
            return partial(predicted_rows, predictor, request, batch_size)
        address = ray if isinstance(ray, str) else None
        return partial(rows_on_ray, self.model.folder, request, device, batch_size, address)

    def predict(
        self, out: Path, request: PredictionRequest, rows: Predict, replace: bool
    ) -> Predictions:
        model, decoding = self.model, request.decoding and request.decoding.model_dump()
        settings = json.loads(json.dumps(asdict(request) | {"decoding": decoding}))
        facts = {"model_digest": model.digest, "source": self.source, "settings": settings}
        constants = {
            "model": model.name,
            "model_version": model.version,
            "model_digest": model.digest,
        }
        with self._writing_to(out, parquet_store.HEADER, parquet_store.LOCK):
            store, records = (
                parquet_store.ParquetStore(out, request, constants),
                SourceRecords(self.images),
            )
            if replace and (differing := store.differences(facts)):
                # Another source's names say nothing about this one's images.
                known = () if "source" in differing else store.known()
                earlier = (image for image, stamp, _ in known if stamp)
                counts = update(
                    store.replacement(facts), records.listing, rows, self.report, earlier
                )
                self._check(counts, out, is_replacement=True)
                store.take_replacement()
            else:
                store.claim(facts)
                had_rows = any(stamp for _, stamp, _ in store.known())
                counts = update(store, records.listing, rows, self.report)
                if had_rows:
                    self._check(counts, out, is_replacement=False)
            with tempfile.TemporaryDirectory() as scratch:
                records.write(table := Path(scratch, RECORDS))
                store.set_records(read_records(table, "Run this again."))
        return self._result(out, counts)

    def index(self, out: Path, rows: Predict) -> Predictions:
        bundle, root = self.model.bundle, str(self.images.root)

        def text_queries() -> NDArray[np.float32] | None:
            with suppress(MissingMethodError):
                return text_embeddings(bundle, SHORT_TEXTS, self._cache).numpy()
            return None

        def with_thumbnails(tasks: Iterable[PendingImage]) -> Iterator[PredictionRow]:
            return rows(task._replace(wants_thumbnail=True) for task in tasks)

        with self._writing_to(out, index.HEADER, index.LOCK), index.explained_damage(out):
            index.check_source(out, self.source, root)
            store = index.IndexStore(out, self.model.digest, bundle.family.embedding_size)
            records = SourceRecords(self.images)
            counts = update(store, records.listing, with_thumbnails, self.report, store.replaced())
            self._check(counts, out, store.is_replacement)
            records.write(out / RECORDS)
            facts = {
                "model": self.model.name,
                "source": self.source,
                "root": root,
                "reading": self._reading,
            }
            store.finish(facts, self.report, text_queries)
        return self._result(out, counts)

    def _check(self, counts: Counts, out: Path, is_replacement: bool) -> None:
        if not counts.readable:
            raise CapsightError(
                f"No image of {self.source} could be read, so nothing was removed. Check the path, "
                "and that its disk is mounted. `capsight predict` into a new folder lists the "
                "causes."
            )
        if is_replacement and counts.kept:
            raise CapsightError(
                f"{counts.kept:,} images that have rows in {out} could not be reached, such as "
                f"{printable(counts.first_kept)}, so those rows were not replaced. Make them "
                "readable and run this again, which resumes, or give another --out."
            )

    def _writing_to(self, out: Path, header: str, lock: str) -> AbstractContextManager[None]:
        others = (path for path in out.glob("*") if path.name != lock and path.name[0] != ".")
        if out.is_file() or (not (out / header).exists() and any(others)):
            raise CapsightError(f"{out} holds other files. Give --out a new or empty folder.")
        return waiting_for(out / lock, self.report, f"another process that writes to {out}")

    def _result(self, out: Path, counts: Counts) -> Predictions:
        if not counts.images:
            raise CapsightError(f"{self.source} holds no images. Check the path.")
        if counts.kept:
            self.report(
                f"warning: {counts.kept:,} images could not be reached, such as "
                f"{printable(counts.first_kept)}, and keep their earlier rows. If you deleted "
                "them, delete their empty folder too, or their lines in the table."
            )
        numbers = (counts.images, counts.predicted, counts.failed, counts.unchanged, counts.removed)
        return Predictions(str(out), self.model.name, self.model.digest, *numbers)
