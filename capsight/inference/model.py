"""What `capsight.load` returns. Imports no training code."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import ValidationError
from torch import Tensor, nn

from capsight.config.sections.tasks import DecodingConfig
from capsight.data.transforms.preprocessing import stack_pixels
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.inputs import Images, each_image
from capsight.models.backbones.base import Features
from capsight.models.hardware import choose_hardware
from capsight.models.text.decoding import Decoded, beam_search, nucleus_sampling


class Caption(NamedTuple):
    text: str
    log_prob: float


class Batch(NamedTuple):
    """Images that have been through the backbone."""

    images: Tensor
    features: Features
    crops: Sequence[Image.Image] = ()


class Model:
    """Takes paths, folders, encoded bytes, PIL images, arrays and tensors, and keeps their order.

    Inference is in fp32, so that a result does not depend on its batch.
    """

    def __init__(self, bundle: Bundle, device: str = "auto") -> None:
        self._bundle = bundle
        self._device = choose_hardware(device).device
        bundle.network.place(self._device).eval()

    @property
    def backbone(self) -> nn.Module:
        """From a normalised (N, 3, H, W) batch to its feature map."""
        return self._bundle.network.backbone

    def embed(self, images: Images, *, batch_size: int = 32) -> NDArray[np.float32]:
        """Pooled features, one row per image."""
        batches = encode_images(self._bundle, images, batch_size, self._device)
        pooled = [batch.features.pooled.cpu() for batch in batches]
        return torch.cat([torch.empty(0, self._bundle.network.feature_size), *pooled]).numpy()

    def caption(
        self, images: Images, *, batch_size: int = 32, **decoding: int | float | str | None
    ) -> list[str]:
        """Takes `beam_size`, or `nucleus_size` and `seed`; also `prompt` and `max_steps`."""
        return [c.text for c in self.caption_with_scores(images, batch_size=batch_size, **decoding)]

    def caption_with_scores(
        self, images: Images, *, batch_size: int = 32, **decoding: int | float | str | None
    ) -> list[Caption]:
        config = decoding_config(**decoding)
        return [
            Caption(self._bundle.require_tokenizer().decode(tokens), log_prob)
            for batch in encode_images(self._bundle, images, batch_size, self._device)
            for tokens, log_prob in write_captions(self._bundle, batch, config)
        ]


def decoding_config(**options: int | float | str | None) -> DecodingConfig:
    """Giving a nucleus size is what chooses sampling."""
    given = {key: value for key, value in options.items() if value is not None}
    name = "nucleus_sampling" if "nucleus_size" in given else "beam_search"
    try:
        return DecodingConfig.model_validate({**given, "name": name}, strict=False)
    except ValidationError as error:
        problem = error.errors()[0]
        raise CapsightError(
            f"{problem['loc'][0]} cannot be {problem['input']!r}. {problem['msg']}."
        ) from error


@torch.no_grad()
def encode_images(
    bundle: Bundle, images: Images, batch_size: int, device: torch.device
) -> Iterator[Batch]:
    if batch_size < 1:
        raise CapsightError(f"batch_size cannot be {batch_size}. Give 1 or more.")
    preprocessing = bundle.preprocessing
    remaining = each_image(images)
    while crops := [preprocessing.resize(image) for image in islice(remaining, batch_size)]:
        normalized = preprocessing.normalize(stack_pixels(crops), device)
        yield Batch(normalized, bundle.network.backbone.extract_features(normalized), crops)


def write_captions(bundle: Bundle, batch: Batch, config: DecodingConfig) -> list[Decoded]:
    head, limit = bundle.network.captioner, bundle.network.architecture.max_length
    prompt = bundle.require_tokenizer().encode_prompt(config.prompt)
    if len(prompt) > limit - 2:
        raise CapsightError(
            f"The prompt has {len(prompt)} tokens, and a caption holds {limit - 2}. Shorten it."
        )
    if config.max_steps:
        limit = min(limit, 1 + len(prompt) + config.max_steps)
    if config.name == "beam_search":
        return beam_search(head, batch.features.map, config.beam_size, limit, prompt)
    # Seeded by its own pixels, an image gets the same sample wherever it stands in the list.
    seeds = [zlib.crc32(image.cpu().numpy().tobytes(), config.seed) for image in batch.images]
    return nucleus_sampling(head, batch.features.map, config.nucleus_size, limit, seeds, prompt)
