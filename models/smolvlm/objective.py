"""Captioning by a published vision-language model, of which only LoRA is trained."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor, nn

from capsight.config.sections.model import ModelConfig
from capsight.errors import CapsightError
from capsight.models.backbones.base import Features
from capsight.models.family import Annotations
from capsight.models.network import Network
from capsight.models.objective import Objective
from capsight.models.smolvlm.decoder import ChatDecoder, Settings
from capsight.models.smolvlm.family import PublishedCaptioner
from capsight.models.smolvlm.published import MODEL_TYPE


class CaptionTexts(NamedTuple):
    texts: list[list[str]]
    """A list for each image."""
    terms: int


class InstructedCaptioning(Objective):
    Settings = Settings
    family = PublishedCaptioner
    language_model = ChatDecoder
    adapts: ClassVar[Mapping[str, str]] = {MODEL_TYPE: "caption_vlm"}
    train_options = ("captions_per_image",)

    @classmethod
    def needs_vocabulary(cls, model: ModelConfig) -> bool:
        return False

    def as_published(self) -> tuple[ModelConfig, int]:
        """The download is given the same instruction."""
        settings = self.settings.model_dump() | {"lora_rank": None}
        changes = {"objective": self.architecture.model.objective, "settings": settings}
        return super().as_published()[0].model_copy(update=changes), 1

    def heads(self, width: int) -> dict[str, nn.Module]:
        if self.architecture.model.head.grid:
            raise CapsightError(
                "model.head.grid would average SmolVLM's image tokens. Unset it; for fewer tokens, "
                "lower images.resolution."
            )
        return {}

    def targets(self, annotations: Annotations) -> CaptionTexts:
        texts = [[caption.text for caption in of_image] for of_image in annotations]
        return CaptionTexts(texts, sum(map(len, texts)))

    def loss_sums(self, network: Network, features: Features, targets: Any) -> dict[str, Tensor]:
        """A caption's loss is the mean over its tokens. One that is cut does not learn to end."""
        decoder, limit = cast(ChatDecoder, network.language_model), self.settings.max_tokens
        captions = [
            [[*decoder.ids(text), decoder.end][:limit] for text in texts] for texts in targets.texts
        ]
        prompts = decoder.prompts(features.map)
        losses = decoder.caption_losses(prompts, captions, self.smoothing(network))
        return {"caption": torch.stack([loss.mean() for loss in losses]).sum()}
