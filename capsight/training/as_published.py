"""A download as a bundle that has not been trained at all."""

from capsight.config.loading import config_from_presets
from capsight.config.sections.towers import BackboneConfig
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.models.backbones.hugging_face import HuggingFaceBackbone
from capsight.models.published.sources import WeightsSource
from capsight.models.towers import NO_TOWERS
from capsight.plugins import OBJECTIVES
from capsight.training.initial_weights import starting_bundle, with_published_weights
from capsight.utils.files import read_json


def bundle_as_published(source: WeightsSource) -> Bundle:
    """The download as a bundle: of the first family that adapts it, or a backbone alone."""
    if not (file := source.file("config.json")):
        raise CapsightError(f"{source.key} has no config.json. Give a model of transformers.")
    kind = read_json(file).get("model_type", "")
    presets = (OBJECTIVES.load(name).adapts.get(kind) for name in OBJECTIVES.names())
    preset = next(filter(None, presets), None)
    given = source.tower.model_dump(include=set(BackboneConfig.model_fields) - {"settings"})
    settings = {
        "model.backbone": given | {"frozen": True},
        "images.resolution": HuggingFaceBackbone.of(source).described(source)[0].size,
    }
    config = config_from_presets([preset] if preset else [], settings)
    if preset:
        return starting_bundle(config, None)
    towers = NO_TOWERS.completed(config.model)
    return with_published_weights(Bundle.blank(config, 0, towers, publisher_pooling=True))
