"""The towers that are loaded from their own files, and handed to a network ready-made."""

from pathlib import Path
from typing import NamedTuple

from capsight.config.sections.model import ModelConfig
from capsight.config.sections.towers import PAIRED, backbone_family
from capsight.models.architecture import Architecture
from capsight.models.backbones.hugging_face import HuggingFaceBackbone
from capsight.models.deferred import DeferredBackbone, DeferredTextTower
from capsight.models.published.language_model import LanguageModel
from capsight.models.published.sources import BACKBONE, TEXT_TOWER, WeightsSource
from capsight.models.published.text_tower import TextTower
from capsight.plugins import OBJECTIVES

_IMAGE, _TEXT, _LANGUAGE = "image_tower", "text_tower", "language_model"
"""The towers' folders in a bundle."""


def has_published_text(model: ModelConfig) -> bool:
    return OBJECTIVES.load(model.objective).text_tower(model) is not None


def published_sources(
    model: ModelConfig, base: Path, with_text: bool = True
) -> list[WeightsSource]:
    """The weights that a run fetches."""
    text_tower = model.contrastive.text_tower
    backbone = WeightsSource(BACKBONE, model.backbone, base)
    is_apart = with_text and text_tower.is_named and has_published_text(model)
    return [backbone] * model.backbone.pretrained + [
        WeightsSource(TEXT_TOWER, text_tower, base)
    ] * is_apart


class Towers(NamedTuple):
    image: HuggingFaceBackbone | None = None
    text: TextTower | None = None
    language: LanguageModel | None = None

    def completed(
        self, model: ModelConfig, base: Path = Path(), with_weights: bool = True
    ) -> "Towers":
        """The towers that the model needs, fetched unless they are here."""
        backbone = WeightsSource(BACKBONE, model.backbone, base)
        text_tower = model.contrastive.text_tower
        image = text = language = None
        if backbone_family(model.backbone.name) == "hf":
            image = self.image or HuggingFaceBackbone.of(backbone).fetched(backbone, with_weights)
        if has_published_text(model) and text_tower.name == PAIRED:
            text = self.text or TextTower.partner(backbone, with_weights)
        elif has_published_text(model):
            source = WeightsSource(TEXT_TOWER, text_tower, base)
            text = self.text or TextTower.sentence_encoder(source, with_weights)
        if kind := OBJECTIVES.load(model.objective).language_model:
            language = self.language or kind.fetched(backbone, with_weights)
        return Towers(image, text, language)

    def untrained(self) -> "Towers":
        return Towers._make(tower and tower.untrained() for tower in self)

    def save(self, bundle: Path) -> None:
        for tower, name in zip(self, (_IMAGE, _TEXT, _LANGUAGE), strict=True):
            if tower:
                tower.save(bundle / name)

    @classmethod
    def load(cls, bundle: Path, shape: Architecture, defer: bool = False) -> "Towers":
        """Loads a bundle's towers. With `defer`, a frozen one is loaded only when needed."""
        model, size = shape.model, shape.image_size
        image: HuggingFaceBackbone | None = None
        text: TextTower | None = None
        if backbone_family(model.backbone.name) == "hf":
            folder, is_late = bundle / _IMAGE, defer and model.backbone.frozen
            image = DeferredBackbone(folder, size) if is_late else HuggingFaceBackbone.load(folder)
        if has_published_text(model):
            folder, is_late = bundle / _TEXT, defer and model.contrastive.text_tower.frozen
            text = DeferredTextTower(folder) if is_late else TextTower.load(folder)
        kind = OBJECTIVES.load(model.objective).language_model
        return cls(image, text, kind and kind.load(bundle / _LANGUAGE))


NO_TOWERS = Towers()
