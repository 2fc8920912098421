"""Searches a folder or an index by text or by image."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from capsight.data.images import image_paths, open_image
from capsight.data.io.locations import Location
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.model import Model
from capsight.models.hardware import choose_hardware
from capsight.reporting.pages import write_page
from capsight.search.folder_scan import Match, nearest
from capsight.search.index import Index
from capsight.tracking.model_uri import Identified
from capsight.utils.terminal import Report


def search(
    bundle: Bundle,
    folder: Path,
    query: str | Path,
    top: int,
    html: Path | None,
    device: str,
    cache: FeatureCache,
) -> list[Match]:
    """A query that is a path is an image."""
    paths, wanted = image_paths([folder]), _embedded(bundle, query, top, device, cache.report)
    matches = nearest(
        bundle, paths, torch.from_numpy(wanted), top, choose_hardware(device).device, cache
    )
    return _shown(matches, bundle, query, html)


def search_index(
    model: Identified,
    folder: Path,
    query: str | Path,
    top: int,
    html: Path | None,
    device: str,
    exact: bool,
    report: Report,
) -> list[Match]:
    index = Index(folder, model.digest)
    wanted = _embedded(model.bundle, query, top, device, report)
    found = index.nearest(wanted, top, "images" if isinstance(query, Path) else "texts", exact)
    paths = index.located([name for name, _ in found])
    matches = [Match(path, score) for path, (_, score) in zip(paths, found, strict=True)]
    return _shown(matches, model.bundle, query, html)


def _embedded(
    bundle: Bundle, query: str | Path, top: int, device: str, report: Report
) -> NDArray[np.float32]:
    if top < 1:
        raise CapsightError(f"top cannot be {top}. Give 1 or more.")
    model = Model(bundle, device, lambda warning: report(f"warning: {warning}"))
    if isinstance(query, Path):
        return model.embed(open_image(query, None, bundle.preprocessing.pixel_range))[0]
    return model.embed_text(query)[0]


def _shown(
    matches: list[Match], bundle: Bundle, query: str | Path, html: Path | None
) -> list[Match]:
    def picture(name: str) -> Image.Image:
        try:
            return open_image(Location.of(name).read(), name, bundle.preprocessing.pixel_range)
        except CapsightError:  # It lies in a shard, or has gone since it was indexed.
            return Image.new("RGB", (1, 1), "lightgrey")

    if html:
        pictured = ((picture(name), name, score) for name, score in matches)
        write_page(html, "search", searches=[(query, pictured)])
    return matches
