"""Image features for grouping similar shots and for judging captions, from one fixed model."""

from functools import cache
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from capsight.config.loading import config_from_presets
from capsight.config.sections.data import SIMILARITY_MODEL, SIMILARITY_REVISION
from capsight.data.shards import Shards
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.feature_cache import FeatureCache
from capsight.inference.features import ImageFeatures
from capsight.models.hardware import Hardware
from capsight.models.towers import NO_TOWERS
from capsight.training.initial_weights import with_published_weights
from capsight.training.loading.frozen_features import row_features

_IMAGES_PER_BATCH = 16


def similarity_features(
    features: FeatureCache, hardware: Hardware, shards: Shards
) -> NDArray[np.float32]:
    """A row for each image. The preset search_small finds the same rows in the cache."""
    bundle, rows, device = _model(), range(len(shards)), hardware.device
    network, view = bundle.network.place(device).eval(), bundle.preprocessing
    found = row_features(features, network, view, shards, rows, _IMAGES_PER_BATCH, device, False)
    network.cpu()
    return cast(ImageFeatures, found).pooled.rows(list(map(shards.image_key, rows))).numpy()


@cache
def _model() -> Bundle:
    backbone = {
        "name": SIMILARITY_MODEL,
        "revision": SIMILARITY_REVISION,
        "pretrained": True,
        "frozen": True,
    }
    config = config_from_presets([], {"model.backbone": backbone, "images.resolution": 224})
    try:
        towers = NO_TOWERS.completed(config.model, Path())
    except CapsightError as error:
        raise CapsightError(
            f"{SIMILARITY_MODEL}, which finds similar shots, could not be fetched. Check the "
            "network, or set data.find_similar to false, and only copies are kept together."
        ) from error
    return with_published_weights(Bundle.blank(config, 0, towers, publisher_pooling=True))
