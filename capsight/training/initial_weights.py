"""What a run starts from, other than random weights and ImageNet's pixel statistics."""

from dataclasses import replace

import numpy as np

from capsight.config.schema import StartConfig
from capsight.data.shards import Shards
from capsight.data.transforms.preprocessing import PerPixel
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.models.backbones.base import IMAGENET, PixelStatistics
from capsight.models.weights import distinct_weights, load_strictly


def with_published_weights(bundle: Bundle) -> Bundle:
    shape, backbone = bundle.network.architecture, bundle.network.backbone
    name = shape.model.backbone.name
    try:
        published = backbone.published(shape.model.backbone, shape.image_size)
    except Exception as error:  # Each hub and HTTP client has exceptions of its own.
        raise CapsightError(
            f"model.backbone.pretrained: the weights of {name} could not be fetched ({error}). "
            "Check the network, or `capsight import` a file of them and start from that."
        ) from error
    load_strictly(backbone, distinct_weights(published), name)
    return bundle.normalizing(published.published_statistics)


def continue_from(start: Bundle, bundle: Bundle, config: StartConfig) -> Bundle:
    """The new bundle, with the earlier one's weights and its way of normalising pixels."""
    earlier, new = (b.network.architecture.model for b in (start, bundle))
    # These change what the weights mean, yet may leave every shape as it is.
    kept = {"model.backbone.name": (earlier.backbone.name, new.backbone.name)}
    kept["model.backbone.shortcut"] = (
        earlier.backbone.shortcut or "A",
        new.backbone.shortcut or "A",
    )
    if not config.backbone_only and bundle.network.objective.has_text_head:
        kept["model.head.heads"] = (str(earlier.head.heads), str(new.head.heads))
    if not config.backbone_only:
        kept["the list of classes"] = (", ".join(start.classes), ", ".join(bundle.classes))
    for key, (before, now) in kept.items():
        if before != now:
            raise CapsightError(
                f"{key} is {now}, but {config.path} was trained with {before}. Make them agree; "
                "for another head, set start_from.backbone_only to true."
            )
    source, target = (
        b.network.backbone if config.backbone_only else b.network for b in (start, bundle)
    )
    load_strictly(target, distinct_weights(source), f"start_from ({config.path})")
    if config.optimizer and not start.optimizer_state:
        raise CapsightError(
            f"{config.path} holds no optimiser state. Train it with train.keep_optimizer, "
            "or unset start_from.optimizer."
        )
    bundle = replace(bundle, optimizer_state=start.optimizer_state if config.optimizer else None)
    pixels = start.preprocessing
    return bundle.normalizing(
        PixelStatistics(pixels.mean, pixels.std), pixels.bgr, pixels.per_pixel
    )


def with_per_pixel_statistics(bundle: Bundle, train: Shards) -> Bundle:
    """Each pixel's mean and deviation over the training images."""
    preprocessing = bundle.preprocessing
    sums = np.zeros((2, 3, preprocessing.size, preprocessing.size))
    for row in range(len(train)):
        pixels = np.asarray(preprocessing.resize(train.image(row))).transpose(2, 0, 1) / 255
        sums += [pixels, pixels**2]
    mean, squares = sums.reshape(2, -1) / len(train)
    # A pixel that never varies, as in a frame, must not be divided by zero.
    std = np.sqrt(np.maximum(squares - mean**2, 1 / 255**2))
    per_pixel = PerPixel(mean=tuple(mean.round(6).tolist()), std=tuple(std.round(6).tolist()))
    return bundle.normalizing(IMAGENET, per_pixel=per_pixel)
