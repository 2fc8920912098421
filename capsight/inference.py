"""What `capsight.load` returns. Imports no training code."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from capsight.bundle import Bundle
from capsight.data.images import ImageInput, open_image
from capsight.data.transforms import stack_pixels
from capsight.errors import CapsightError
from capsight.models.backbones import pool
from capsight.models.decoding import beam_search
from capsight.models.hardware import choose_hardware

Images = ImageInput | Iterable[ImageInput]
_ONE_IMAGE = (str, os.PathLike, bytes, Image.Image)


class Caption(NamedTuple):
    text: str
    log_prob: float


class Model:
    """Images are paths, encoded bytes or PIL images; results come in the order given.

    Inference is in fp32, so that a result does not depend on its batch.
    """

    def __init__(self, bundle: Bundle, device: str = "auto") -> None:
        self._bundle = bundle
        self._device = choose_hardware(device).device
        self._network = bundle.network.place(self._device).eval()

    @property
    def backbone(self) -> nn.Module:
        """From a normalised (N, 3, H, W) batch to its feature map."""
        return self._network.backbone

    def embed(self, images: Images, *, batch_size: int = 32) -> NDArray[np.float32]:
        """Average-pooled features, one row per image."""
        pooled = [pool(maps).cpu() for maps in self._feature_maps(images, batch_size)]
        return torch.cat([torch.empty(0, self._network.feature_size), *pooled]).numpy()

    def caption(self, images: Images, *, beam_size: int = 5, batch_size: int = 32) -> list[str]:
        scored = self.caption_with_scores(images, beam_size=beam_size, batch_size=batch_size)
        return [caption.text for caption in scored]

    def caption_with_scores(
        self, images: Images, *, beam_size: int = 5, batch_size: int = 32
    ) -> list[Caption]:
        _require_positive("beam_size", beam_size)
        max_length = self._network.architecture.max_length
        return [
            Caption(self._bundle.tokenizer.decode(decoded.tokens), decoded.log_prob)
            for maps in self._feature_maps(images, batch_size)
            for decoded in beam_search(self._network.textual, maps, beam_size, max_length)
        ]

    @torch.no_grad()
    def _feature_maps(self, images: Images, batch_size: int) -> Iterator[Tensor]:
        _require_positive("batch_size", batch_size)
        preprocessing = self._bundle.preprocessing
        remaining = iter([images] if isinstance(images, _ONE_IMAGE) else images)
        while batch := [preprocessing.resize(open_image(i)) for i in islice(remaining, batch_size)]:
            yield self.backbone(preprocessing.normalize(stack_pixels(batch), self._device))


def _require_positive(name: str, value: int) -> None:
    if value < 1:
        raise CapsightError(f"{name} cannot be {value}. Give 1 or more.")
