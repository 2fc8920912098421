"""What a run starts from, other than random weights and ImageNet's pixel statistics."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import numpy as np
from PIL import Image

from capsight.config.schema import Config, StartConfig
from capsight.config.sections.towers import backbone_family
from capsight.data.shards import Shards
from capsight.data.text.tokenizer import Tokenizer
from capsight.data.transforms.preprocessing import PerPixel, Preprocessing, stack_pixels
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.models.adaptation import adapt
from capsight.models.backbones.base import IMAGENET, PixelStatistics, View
from capsight.models.network import seeded
from capsight.models.published.sources import BACKBONE, WeightsSource, pinned
from capsight.models.towers import NO_TOWERS, published_sources
from capsight.models.weights import distinct_weights, load_strictly


def starting_bundle(
    config: Config,
    tokenizer: Tokenizer | None,
    classes: Sequence[str] = (),
    earlier: Bundle | None = None,
    base: Path = Path(),
) -> Bundle:
    """The bundle to train. `earlier` is the model of `start_from`; folders start at `base`."""
    start, towers = config.start_from, earlier.network.towers if earlier else NO_TOWERS
    if start and start.backbone_only:
        towers = towers._replace(text=None, language=None)
    model = pinned(config.model, published_sources(config.model, base, not towers.text))
    publisher_pooling = model.backbone.pretrained and backbone_family(model.backbone.name) in (
        "timm",
        "hf",
    )
    bundle = Bundle.untrained(
        config.model_copy(update={"model": model}),
        tokenizer,
        classes,
        towers=towers.completed(model, base),
        publisher_pooling=earlier.network.architecture.pooling == "own"
        if earlier
        else publisher_pooling,
    )
    if earlier and start:
        bundle = continue_from(earlier, bundle, start)
    elif model.backbone.pretrained:
        bundle = with_published_weights(bundle, base)
    with seeded(bundle.seed):
        for tower, settings in bundle.network.configured_towers():
            adapt(tower, settings)
    return bundle


def with_published_weights(bundle: Bundle, base: Path = Path()) -> Bundle:
    shape, published = bundle.network.architecture, bundle.network.backbone
    if not bundle.network.towers.image:
        source = WeightsSource(BACKBONE, shape.model.backbone, base)
        if source.folder and not source.repository:
            raise CapsightError(
                f"{BACKBONE}.folder is for timm's and Hugging Face's models. For "
                f"{source.tower.name}, `capsight import` its weights, and start from those."
            )
        config = shape.model.backbone.model_copy(
            update={"folder": source.folder and str(source.folder)}
        )
        with source.explained():
            published = published.published(config, shape.image_size)
        load_strictly(bundle.network.backbone, distinct_weights(published), config.name)
    return bundle.normalizing(published.published_statistics).viewing(published.published_view)


def differs_from_its_processor(bundle: Bundle, base: Path) -> bool:
    """Whether the publisher's image processor does more than its settings say."""
    tower, view = bundle.network.towers.image, bundle.preprocessing
    if not tower or bundle.start_from or tower.published_view != _view_of(view):
        return False
    y, x, channel = np.indices((300, 400, 3))
    image = Image.fromarray((128 + 100 * np.sin(x / 9 + channel) * np.cos(y / 7)).astype(np.uint8))
    theirs = tower.processed(
        WeightsSource(BACKBONE, bundle.network.architecture.model.backbone, base), image
    )
    ours = view.normalize(stack_pixels([view.resize(image)]), theirs.device)
    return ours.shape != theirs.shape or bool((ours - theirs).abs().mean() > 0.05 * theirs.std())


def _view_of(pixels: Preprocessing) -> View:
    return View(*(getattr(pixels, key) for key in View._fields))


def continue_from(start: Bundle, bundle: Bundle, config: StartConfig) -> Bundle:
    """The new bundle, with the earlier one's weights and its way of preparing pixels."""
    earlier, new = (b.network.architecture.model for b in (start, bundle))
    # These change what the weights mean, yet may leave every shape as it is.
    kept = {"model.backbone.name": (earlier.backbone.name, new.backbone.name)}
    kept["model.backbone.shortcut"] = (
        earlier.backbone.shortcut or "A",
        new.backbone.shortcut or "A",
    )
    if not config.backbone_only:
        for key in bundle.network.objective.fixed_settings:
            kept[f"model.{key}"] = (attrgetter(key)(earlier), attrgetter(key)(new))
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
    state, pixels = start.optimizer_state if config.optimizer else None, start.preprocessing
    bundle = replace(bundle, optimizer_state=state, start_from=config).with_pixel_range(
        pixels.pixel_range
    )
    is_published = start.network.architecture.pooling == "own"
    if is_published and pixels.resize_to and pixels.transforms == bundle.preprocessing.transforms:
        bundle = bundle.viewing(_view_of(pixels))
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
