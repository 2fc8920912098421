"""The routes that run the model alone. They give what `capsight.load` gives."""

import threading
from functools import partial
from typing import Any

import numpy as np
from fastapi import APIRouter

from capsight.data.images import open_image
from capsight.data.pixel_range import PixelRange
from capsight.errors import CapsightError
from capsight.inference.pixels import Loaded
from capsight.inference.predictor import PredictionRequest, PredictionRow, decoding_config
from capsight.service.bodies import PredictionAnswer, PredictionBody
from capsight.service.served_model import ServedModel
from capsight.service.switching import ModelSwitch

DECODING = threading.BoundedSemaphore(2)
"""Held while a request's images are open: one can take 300 MB."""


def prediction_routes(models: ModelSwitch) -> APIRouter:
    router = APIRouter(tags=["model"])

    @router.post("/embed", response_model=PredictionAnswer)
    def embed(body: PredictionBody) -> Any:
        """`embedding` for images and `text_embedding` for texts; for pairs also `similarity`."""
        served, columns = models.current(), dict[str, Any]()
        if body.images and body.texts and len(body.images) != len(body.texts):
            raise CapsightError("Images and texts are taken in pairs. Send as many of each.")
        if body.images or not body.texts:
            rows = _rows(served, body, PredictionRequest())
            columns["embedding"] = np.stack([row["embedding"] for row in rows])
        if body.texts:
            columns["text_embedding"] = served.predictor.embed_texts(body.texts).numpy()
        if len(columns) == 2:
            columns["similarity"] = np.einsum("ij,ij->i", *columns.values())
        lists = zip(*(values.tolist() for values in columns.values()), strict=True)
        return served.identity | {
            "predictions": [dict(zip(columns, r, strict=True)) for r in lists]
        }

    @router.post("/classify", response_model=PredictionAnswer)
    def classify(body: PredictionBody) -> Any:
        """Each image's `label` and `scores`, among `params.labels` or a classifier's classes."""
        request = PredictionRequest(None, tuple(body.params.labels), tuple(body.params.templates))
        return _answer(models.current(), body, request, "label", "score", "scores")

    @router.post("/caption", response_model=PredictionAnswer)
    def caption(body: PredictionBody) -> Any:
        """Each image's `caption` and `log_prob`."""
        decoding = decoding_config(beam_size=body.params.beam_size, prompt=body.params.prompt)
        return _answer(models.current(), body, PredictionRequest(decoding), "caption", "log_prob")

    return router


def _answer(
    served: ServedModel, body: PredictionBody, request: PredictionRequest, *columns: str
) -> dict[str, Any]:
    rows = _rows(served, body, request)
    return served.identity | {"predictions": [{key: row[key] for key in columns} for row in rows]}


def _rows(
    served: ServedModel, body: PredictionBody, request: PredictionRequest
) -> list[PredictionRow]:
    if not body.images:
        raise CapsightError("The request has no image. Send `images`, each in base 64.")
    load = partial(_opened, served.pixel_range)
    with DECODING:
        return list(served.predictor.rows(enumerate(body.images), request, load))


def _opened(pixel_range: PixelRange | None, numbered: tuple[int, bytes]) -> Loaded[PredictionRow]:
    return {}, open_image(numbered[1], f"image {numbered[0]}", pixel_range)
