"""SmolVLM's image encoder and connector, whose output is the language model's image tokens."""

import copy
import math
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from capsight.errors import CapsightError
from capsight.models.backbones.base import Features, PixelStatistics, View
from capsight.models.backbones.hugging_face import HuggingFaceBackbone
from capsight.models.published.sources import WeightsSource
from capsight.models.published.transformers_models import Repository, library
from capsight.models.smolvlm.published import one_tile_processor, whole_model


class ImageTower(HuggingFaceBackbone):
    @classmethod
    def fetched(cls, source: WeightsSource, with_weights: bool = True) -> Self:
        model = whole_model(source, with_weights).model
        # transformers has no class for these two parts, so they get an empty language model.
        empty = model.config.text_config = copy.deepcopy(model.config.text_config)
        empty.update({"num_hidden_layers": 0, "vocab_size": 1})
        empty.update(dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")))
        with library():
            model.text_model = type(model.text_model)(empty)
        torch.nn.init.zeros_(model.text_model.get_input_embeddings().weight)
        tower = cls(model)
        tower.published_view, tower.published_statistics = cls.described(source)
        return tower

    @staticmethod
    def described(source: WeightsSource) -> tuple[View, PixelStatistics]:
        with source.explained():
            images = one_tile_processor(Repository.of(source)).image_processor
        side = images.max_image_size["longest_edge"]
        view = View(side, side, Image.Resampling(images.resample).name.lower(), squash=True)
        return view, PixelStatistics(tuple(images.image_mean), tuple(images.image_std))

    @staticmethod
    def processed(source: WeightsSource, image: Image.Image) -> Tensor:
        with source.explained():
            images = one_tile_processor(Repository.of(source)).image_processor
            return images(image, return_tensors="pt").pixel_values[:, 0]

    def measure(self, image_size: int) -> Features:
        """Blank features of the computed shape, since a real pass takes seconds."""
        config = self.model.config
        token_side = config.vision_config.patch_size * config.scale_factor
        if image_size % token_side:
            raise CapsightError(
                f"images.resolution is {image_size}, but this backbone takes multiples of "
                f"{token_side}. Try {config.vision_config.image_size}."
            )
        side = image_size // token_side
        return Features.averaged(torch.zeros(1, config.text_config.hidden_size, side, side))

    def map_and_pooled(self, images: Tensor) -> Features:
        # Part by part, since the whole would build an attention mask for padding that is not there.
        vision = self.model.vision_model
        patches = images.shape[-1] // vision.patch_size
        is_real = images.new_ones(images.shape[0], patches, patches, dtype=torch.bool)
        hidden = vision.encoder(inputs_embeds=vision.embeddings(images, is_real)).last_hidden_state
        tokens = self.model.connector(vision.post_layernorm(hidden).contiguous())
        side = math.isqrt(tokens.shape[1])
        return Features.averaged(tokens.unflatten(1, (side, side)).permute(0, 3, 1, 2))
