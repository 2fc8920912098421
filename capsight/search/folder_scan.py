"""The images of a folder that are nearest to a text, or to another image."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsight.data.digests import image_key
from capsight.data.images import UnreadableImageError, open_image
from capsight.data.transforms.preprocessing import stack_pixels
from capsight.errors import CapsightError, printable
from capsight.inference.bundle import Bundle
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.features import image_features
from capsight.inference.joint_space import image_embeddings

_BATCH_SIZE = 32


class Match(NamedTuple):
    image: str
    score: float
    """The cosine."""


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

    def batches(places: list[int]) -> Iterator[tuple[Sequence[int], Tensor]]:
        for start in range(0, len(places), _BATCH_SIZE):
            crops = {}
            for place in places[start : start + _BATCH_SIZE]:
                with suppress(UnreadableImageError):
                    crops[place] = view.resize(open_image(files[place], None, view.pixel_range))
            if crops:
                yield list(crops), view.normalize(stack_pixels(list(crops.values())), device)

    table = image_features(cache, bundle.network, view, list(keys.values()), batches).pooled
    read = {path: key for path, key in keys.items() if key in table}
    if unread := [printable(str(path)) for path in paths if path not in read]:
        if not read:
            raise CapsightError(f"No image could be read, such as {unread[0]}. Check the folder.")
        cache.report(
            f"warning: {len(unread):,} of {len(paths):,} images could not be read, "
            f"such as {unread[0]}."
        )
    rows = normalize(image_embeddings(bundle, table.rows(list(read.values()))))
    scores, order = (rows @ normalize(query, dim=0)).sort(descending=True, stable=True)
    names = list(map(str, read))
    return [
        Match(names[at], score)
        for at, score in zip(order[:top].tolist(), scores[:top].tolist(), strict=True)
    ]
