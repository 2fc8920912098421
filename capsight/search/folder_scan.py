"""The images of a folder that are nearest to a text, or to another image."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsight.data.digests import image_key
from capsight.data.images import UnreadableImageError, open_image
from capsight.errors import CapsightError, printable
from capsight.inference.bundle import Bundle
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.features import image_features
from capsight.inference.pixels import Loaded, pixel_batches
from capsight.inference.predictor import BATCH_SIZE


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


@torch.no_grad()
def nearest(
    bundle: Bundle,
    paths: Sequence[Path],
    query: Tensor,
    top: int,
    device: torch.device,
    cache: FeatureCache,
) -> list[Match]:
    """An exact scan. Only images that the cache has not seen go through the backbone."""
    view, keys = bundle.preprocessing, dict[Path, int]()
    for path in paths:
        with suppress(OSError):
            keys[path] = image_key(path.read_bytes())
    files = list(keys)

    def load(place: int) -> Loaded[int]:
        try:
            return place, open_image(files[place], None, view.pixel_range)
        except UnreadableImageError:
            return place, None

    batches = partial(pixel_batches, load=load, view=view, size=BATCH_SIZE, device=device)
    table = image_features(cache, bundle.network, view, list(keys.values()), batches).pooled
    read = {path: key for path, key in keys.items() if key in table}
    if unread := [printable(str(path)) for path in paths if path not in read]:
        if not read:
            raise CapsightError(f"No image could be read, such as {unread[0]}. Check the folder.")
        cache.report(
            f"warning: {len(unread):,} of {len(paths):,} images could not be read, "
            f"such as {unread[0]}."
        )
    rows = normalize(bundle.family.encode_image(table.rows(list(read.values()))).cpu())
    scores, order = (rows @ normalize(query, dim=0)).sort(descending=True, stable=True)
    names = list(map(str, read))
    return [
        Match(names[at], score)
        for at, score in zip(order[:top].tolist(), scores[:top].tolist(), strict=True)
    ]
