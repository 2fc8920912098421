"""Searches a folder or an index. A query that is a path is an image."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from capsight.data.images import image_paths, open_image
from capsight.data.io.locations import Location
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.errors import CapsightError
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.predictor import PredictionRequest, Predictor
from capsight.reporting.pages import write_page
from capsight.search.folder_scan import Match, nearest
from capsight.search.index import Index


def search_folder(
    predictor: Predictor, folder: Path, query: str | Path, top: int, cache: FeatureCache
) -> list[Match]:
    paths, wanted = image_paths([folder]), torch.from_numpy(_embedding(predictor, query))
    return nearest(predictor.bundle, paths, wanted, top, predictor.device, cache)


def search_index(
    predictor: Predictor, index: Index, query: str | Path, top: int, exact: bool
) -> list[Match]:
    kind = "images" if isinstance(query, Path) else "texts"
    found = index.nearest(_embedding(predictor, query), top, kind, exact)
    names = [name for name, _ in found]
    paths, records = index.located(names), index.records(names)
    return [
        Match(path, score, record.get("id"), record.get("columns") or {})
        for path, (_, score), record in zip(paths, found, records, strict=True)
    ]


def _embedding(predictor: Predictor, query: str | Path) -> NDArray[np.float32]:
    if isinstance(query, Path):
        (row,) = predictor.rows([query], PredictionRequest())
        return row["embedding"]
    return predictor.embed_texts(query)[0].numpy()


def write_matches(page: Path, query: str | Path, matches: list[Match], view: Preprocessing) -> None:
    def picture(name: str) -> Image.Image:
        try:
            return open_image(Location.of(name).read(), name, view.pixel_range)
        except CapsightError:  # It lies in a shard, or has gone since it was indexed.
            return Image.new("RGB", (1, 1), "lightgrey")

    pictured = ((picture(name), name, score) for name, score in matches)
    write_page(page, "search", searches=[(query, pictured)])
