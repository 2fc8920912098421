"""The one search, behind the command, Python and the service."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from threadpoolctl import ThreadpoolController

from capsight.data.audit.copies import copy_labels
from capsight.data.audit.thumbnails import SIDE
from capsight.data.images import ImageInput, open_image
from capsight.data.io.locations import Location
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.errors import CapsightError, printable
from capsight.inference.predictor import PredictionRequest, Predictor
from capsight.inference.texts import checked_texts
from capsight.reporting.pages import write_page
from capsight.search.collection import Collection, Ranked
from capsight.search.filters import Mask, Where, selected
from capsight.utils.charsets import valid_text
from capsight.utils.vectors import Rows, Vectors, unit

_BLANK_BELOW = 8
"""A thumbnail that spans fewer levels is a copy of nothing."""


@dataclass(frozen=True)
class Match:
    """A search's result. It unpacks as its image and its score."""

    image: str
    score: float
    """The cosine."""
    id: str | None = None
    """The id of its row, if the images came from a table that has ids."""
    columns: dict[str, Any] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.image, self.score))

    def __getitem__(self, place: int) -> Any:
        return (self.image, self.score)[place]


@dataclass(frozen=True)
class Query:
    """The parameters of `Session.search`, which describes them."""

    text: str | None = None
    image: ImageInput | None = None
    like: str | None = None
    where: Where = field(default_factory=dict)
    top: int = 10
    offset: int = 0
    cutoff: bool = True
    keywords: bool = True
    copies: bool = False
    exact: bool = False

    def __post_init__(self) -> None:
        if self.text is None and self.image is None and self.like is None:
            raise CapsightError("There is nothing to search by. Give text, image or like.")
        for name, value, least in (("top", self.top, 1), ("offset", self.offset, 0)):
            if value < least:
                raise CapsightError(f"{name} cannot be {value}. Give {least} or more.")


class Searcher:
    def __init__(
        self,
        predictor: Predictor,
        collection: Collection,
        embed_text: Callable[[str], Vectors] | None = None,
    ) -> None:
        self.predictor, self.collection = predictor, collection
        self._embed_text = embed_text or (lambda text: predictor.embed_texts(text)[0].numpy())

    def search(self, query: Query) -> list[Match]:
        """Rows with the text as their id, as a cell, or among their words, and then the nearest."""
        images = self.collection
        among, example = selected(images.columns, query.where, len(images)), self._example(query)
        text = None if query.text is None else checked_texts(query.text)[0]
        vector, hidden = self._vector(query, text, example), np.array(example, np.int64)
        among[hidden] = False
        is_text_alone = text is not None and query.image is None and not example
        tiers = [np.ones(len(images), bool)]
        if text and query.keywords:
            tiers[:0] = [*images.with_name(text), images.with_words(text)]
        cutoff = self.predictor.bundle.text_cutoff if query.cutoff and is_text_alone else None
        end = query.offset + query.top
        count = end if query.copies else end + end // 2
        while True:
            # BLAS's threads would spin afterwards, on the cores that the next query's tower needs.
            with _blas().limit(limits=1):
                rows, scores = self._ranked(vector, count, among, tiers, cutoff, query)
                is_first = self._is_first_copy(np.concatenate([hidden, rows]), query)[len(hidden) :]
            if is_first.sum() >= end or len(rows) < count:
                page = slice(query.offset, end)
                return self._matches(rows[is_first][page], scores[is_first][page])
            count *= 4

    def _example(self, query: Query) -> list[int]:
        if query.like is None:
            return []
        if (row := self.collection.row_of(valid_text(query.like))) is None:
            wanted = printable(query.like[:100])
            raise CapsightError(f"No image has the id {wanted}. Give a result's id, or its image.")
        return [row]

    def _vector(self, query: Query, text: str | None, example: list[int]) -> Vectors:
        parts = [*map(self.collection.vector, example), *([self._embed_text(text)] if text else [])]
        if query.image is not None:
            (row,) = self.predictor.rows([query.image], PredictionRequest())
            parts.append(row["embedding"])
        return unit(unit(np.stack(parts)).sum(axis=0))

    def _ranked(
        self,
        vector: Vectors,
        count: int,
        among: Mask,
        tiers: list[Mask],
        cutoff: float | None,
        query: Query,
    ) -> Ranked:
        """The rows tier after tier, each by cosine. The cutoff applies to the last tier only."""
        kind = "images" if query.text is None else "texts"
        rows, scores = np.empty(0, np.int64), np.empty(0, np.float32)
        for tier in tiers:
            if len(rows) >= count or not (wanted := among & tier).any():
                continue
            found, near = self.collection.nearest(
                vector, count - len(rows), wanted, kind, query.exact
            )
            is_kept = near >= (cutoff if cutoff is not None and tier is tiers[-1] else -np.inf)
            rows, scores = np.append(rows, found[is_kept]), np.append(scores, near[is_kept])
            among = among & ~tier
        return rows, scores

    def _is_first_copy(self, rows: Rows, query: Query) -> Mask:
        """Copies have the same bytes, or are what the audit calls copies."""
        is_first = np.full(len(rows), query.copies)
        if query.copies or not len(rows):
            return is_first
        stamps = self.collection.stamps.take(rows).to_pylist()
        contents = [stamp.partition("|")[2] or str(at) for at, stamp in enumerate(stamps)]
        distinct = np.sort(np.unique(contents, return_index=True)[1])
        blank = bytes(SIDE * SIDE * 3)
        joined = b"".join(small or blank for small in self.collection.thumbnails(rows[distinct]))
        pictures = np.frombuffer(joined, np.uint8).reshape(-1, SIDE, SIDE, 3)
        shown = np.flatnonzero(np.ptp(pictures, axis=(1, 2)).max(axis=1) >= _BLANK_BELOW)
        labels = np.arange(len(distinct))
        labels[shown] = len(distinct) + copy_labels(shown, pictures.__getitem__)
        is_first[distinct[np.unique(labels, return_index=True)[1]]] = True
        return is_first

    def _matches(self, rows: Rows, scores: Vectors) -> list[Match]:
        images = self.collection
        records = images.records.take(rows).to_pylist() if images.records else [{}] * len(rows)
        return [
            Match(images.place_of(name), score, record.get("id"), record.get("columns") or {})
            for name, score, record in zip(
                images.names.take(rows).to_pylist(), scores.tolist(), records, strict=True
            )
        ]


@cache
def _blas() -> ThreadpoolController:
    """The process's BLAS libraries, which take milliseconds to find."""
    return ThreadpoolController().select(user_api="blas")


def write_matches(page: Path, query: Query, matches: list[Match], view: Preprocessing) -> None:
    def picture(name: str) -> Image.Image:
        try:
            return open_image(Location.of(name).read(), name, view.pixel_range)
        except CapsightError:  # It lies in a shard, or has gone since it was indexed.
            return Image.new("RGB", (1, 1), "lightgrey")

    title = " + ".join(str(part) for part in (query.text, query.image, query.like) if part)
    pictured = ((picture(name), name, score) for name, score in matches)
    write_page(page, "search", searches=[(title, pictured)])
