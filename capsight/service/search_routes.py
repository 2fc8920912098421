"""The routes that search the index, show its images, and compare two models on it."""

import io
import math
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from fastapi import APIRouter, HTTPException, Response
from PIL import Image

from capsight.data.audit.thumbnails import SIDE
from capsight.data.images import open_to_suit
from capsight.data.io.locations import Location
from capsight.data.pixel_range import PixelRange
from capsight.errors import CapsightError
from capsight.reporting.pages import fitted
from capsight.search.queries import Query
from capsight.service.bodies import SearchAnswer, SearchRequest
from capsight.service.prediction_routes import DECODING
from capsight.service.rivals import Rivals
from capsight.service.served_model import ServedModel
from capsight.service.switching import ModelSwitch

_THUMBNAIL_SIDE, _THUMBNAILS_KEPT = 384, 2048
_CACHED = {"Cache-Control": "private, max-age=300"}


def search_routes(models: ModelSwitch) -> APIRouter:
    router, rivals = APIRouter(tags=["search"]), Rivals(models.session)

    @router.post("/search", response_model=SearchAnswer)
    def search(body: SearchRequest) -> Any:
        """The images nearest to a text, an image, an indexed image, or several of those."""
        answer = _searched(models.current(), body.query())
        models.metrics.empty.inc(not answer["results"])
        return answer

    @router.post("/compare")
    def compare(body: SearchRequest) -> dict[str, Any]:
        """One query on this model, and on the candidate or else the model that it started from.

        Keywords are off, since they would put the same rows first on both sides.
        """
        served, query = models.current(), replace(body.query(), keywords=False)
        ours = _searched(served, query) | {"role": models.alias.partition("@")[2] or "served"}
        role, address = rivals.of(served.model)
        theirs = _searched(other := models.other(address), query) | {"role": role}
        return {"sides": [ours, theirs], **rivals.verdicts(served.model, other.model, role)}

    @router.get("/info")
    def info() -> dict[str, Any]:
        """The model, what it can do, and the columns that make useful filters."""
        served = models.current(wait=False)
        family, index = served.model.bundle.family, served.index
        return served.identity | {
            "images": index and len(index.rows),
            "reads_text": family.offers("encode_text"),
            "facets": index.facets if index else [],
        }

    @router.get("/thumbnail", response_class=Response)
    def thumbnail(image: str) -> Response:
        """A small JPEG of an indexed image, given by its id or by a result's `image`."""
        served = models.current()
        rows = served.searcher().collection
        if (row := rows.row_of(image)) is None:
            raise HTTPException(404, "The index has no such image.")
        place, pixel_range = rows.place_of(rows.names[row].as_py()), served.pixel_range
        try:
            content = _thumbnail(place, rows.stamps[row].as_py(), pixel_range)
        except CapsightError as error:  # It lies in a shard, or has gone since it was indexed.
            if not (small := rows.thumbnails(np.array([row]))[0]):
                raise HTTPException(404, "That image cannot be read any more.") from error
            content = _jpeg(Image.frombytes("RGB", (SIDE, SIDE), small))
        return Response(content, headers=_CACHED, media_type="image/jpeg")

    return router


def _searched(served: ServedModel, query: Query) -> dict[str, Any]:
    with nullcontext() if query.image is None else DECODING:
        return served.identity | {"results": served.searcher().search(query)}


@lru_cache(_THUMBNAILS_KEPT)
def _thumbnail(place: str, stamp: str, pixel_range: PixelRange | None) -> bytes:
    """`stamp` changes with the file, and is here for the cache's key."""

    def shorter_side(width: int, height: int) -> int:
        return math.ceil(_THUMBNAIL_SIDE * min(width, height) / max(width, height))

    content = Location.of(place).read()
    with DECODING:
        image = open_to_suit(content, shorter_side, pixel_range)[0]
        return _jpeg(fitted(image, min(_THUMBNAIL_SIDE, max(image.size))))


def _jpeg(image: Image.Image) -> bytes:
    image.save(encoded := io.BytesIO(), "JPEG", quality=85)
    return encoded.getvalue()
