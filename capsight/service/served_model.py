"""A model with its index. A request takes one of these once, so it never mixes two models."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from capsight.data.images import UnreadableImageError
from capsight.data.io.file_errors import UnreadableFileError
from capsight.data.io.locations import Location
from capsight.errors import CapsightError
from capsight.inference.predictor import PredictionRequest, Predictor
from capsight.inference.sample_texts import SHORT_TEXTS
from capsight.models.family import MissingMethodError
from capsight.search.index_reader import Index
from capsight.search.queries import Searcher
from capsight.service.text_batcher import TextBatcher
from capsight.tracking.model_uri import Identified

_MOST_CHOICES, _TEXTS_TRIED = 200, 8


class ServedModel:
    def __init__(self, model: Identified, device: str, in_turn: Callable[..., Any]) -> None:
        self.model = model
        self.predictor = Predictor(model.bundle, device, lambda _: None, in_turn)
        self.pixel_range = model.bundle.preprocessing.pixel_range
        self._texts = TextBatcher(self.predictor.embed_texts)
        self.index: ServedIndex | None = None
        """Replaced as a whole when the source changes. Every one is by this same model."""

    @property
    def identity(self) -> dict[str, Any]:
        return {"model": self.model.name, "version": self.model.version}

    def searcher(self) -> Searcher:
        if not (index := self.index):
            raise CapsightError("This service has no index. Start it with --index DIR.")
        return Searcher(self.predictor, index.rows, self._texts.embed)

    def warm_up(self) -> None:
        """Runs each tower once, so that no request waits for one to load, or sees it fail."""
        with suppress(MissingMethodError):
            self.predictor.embed_texts(SHORT_TEXTS[:_TEXTS_TRIED])
        if self.index:
            rows = self.index.rows
            rows.with_name("a")
            with suppress(UnreadableFileError, UnreadableImageError):
                image = Location.of(rows.place_of(rows.names[0].as_py())).read()
                list(self.predictor.rows([image], PredictionRequest()))


class ServedIndex:
    def __init__(self, rows: Index, headers: tuple[str, str]) -> None:
        """`headers` are those of the main index and of this one, as they were when it was read."""
        self.rows, self.headers = rows, headers
        rows.load_vectors()

    @cached_property
    def facets(self) -> list[dict[str, Any]]:
        """The columns that the page offers as filters: those with numbers, or with few values."""
        found = []
        for name, cells in self.rows.columns.items():
            if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
                found.append({"column": name, **pc.min_max(cells).as_py()})
            elif (
                1 < len(values := cells.unique().drop_null()) <= min(_MOST_CHOICES, len(cells) - 1)
            ):
                found.append({"column": name, "values": sorted(values.to_pylist())})
        return found
