"""Weights that a run starts from, other than random ones."""

from capsight.bundle import Bundle
from capsight.config.schema import StartConfig
from capsight.errors import CapsightError
from capsight.models.backbones import PixelStatistics, load_published_weights
from capsight.models.weights import distinct_weights, load_strictly


def with_published_weights(bundle: Bundle) -> Bundle:
    name = bundle.network.architecture.model.backbone.name
    return bundle.normalizing(load_published_weights(bundle.network.backbone, name))


def continue_from(start: Bundle, bundle: Bundle, config: StartConfig) -> Bundle:
    """The new bundle, with the earlier one's weights and its way of normalising pixels."""
    earlier, new = (b.network.architecture.model for b in (start, bundle))
    # These change what the weights mean, yet may leave every shape as it is.
    kept = {"model.backbone.name": (earlier.backbone.name, new.backbone.name)}
    if not config.backbone_only and not new.classifies:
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
    return bundle.normalizing(PixelStatistics(start.preprocessing.mean, start.preprocessing.std))
