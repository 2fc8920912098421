"""Searches a folder by text or by image."""

from functools import partial
from pathlib import Path

import torch

from capsight.data.images import image_paths, open_image
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.model import Model
from capsight.inference.search import Match, nearest
from capsight.models.hardware import choose_hardware
from capsight.reporting.pages import write_page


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
    if top < 1:
        raise CapsightError(f"top cannot be {top}. Give 1 or more.")
    paths = image_paths([folder])
    model = Model(bundle, device, lambda warning: cache.report(f"warning: {warning}"))
    opened = partial(open_image, pixel_range=bundle.preprocessing.pixel_range)
    (wanted,) = model.embed(opened(query)) if isinstance(query, Path) else model.embed_text(query)
    matches = nearest(
        bundle, paths, torch.from_numpy(wanted), top, choose_hardware(device).device, cache
    )
    if html:
        pictured = ((opened(name), name, score) for name, score in matches)
        write_page(html, "search", searches=[(query, pictured)])
    return matches
