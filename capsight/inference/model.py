"""What `capsight.load` returns. Imports no training code."""

import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import ValidationError
from torch import Tensor, nn

from capsight.config.sections.tasks import DEFAULT_TEMPLATE, DecodingConfig
from capsight.data.transforms.preprocessing import stack_pixels
from capsight.errors import CapsightError
from capsight.inference import joint_space
from capsight.inference.bundle import Bundle
from capsight.inference.inputs import Images, each_image
from capsight.inference.joint_space import Classified
from capsight.models.backbones.base import Features
from capsight.models.hardware import choose_hardware
from capsight.models.virtex.decoding import Decoded, beam_search, nucleus_sampling


class Caption(NamedTuple):
    text: str
    log_prob: float


class Batch(NamedTuple):
    """Images that have been through the backbone."""

    images: Tensor
    """Or, where only their cached features are at hand, those."""
    features: Features
    crops: Sequence[Image.Image] = ()


class Model:
    """Takes paths, folders, encoded bytes, PIL images, arrays and tensors, and keeps their order.

    Inference is in fp32, so that a result does not depend on its batch.
    """

    def __init__(
        self, bundle: Bundle, device: str = "auto", warn: Callable[[str], None] = warnings.warn
    ) -> None:
        self._bundle, self._warn = bundle, warn

        self._device = choose_hardware(device).device
        bundle.network.place(self._device).eval()

    @property
    def backbone(self) -> nn.Module:
        """The torch module from a normalised (N, 3, H, W) batch to its feature map."""
        return self._bundle.network.backbone

    def embed(self, images: Images, *, batch_size: int = 32) -> NDArray[np.float32]:
        """A row per image: pooled features, or a unit vector in the space of `embed_text`."""
        batches = encode_images(self._bundle, images, batch_size, self._device)
        pooled = [batch.features.pooled.to("cpu", copy=True) for batch in batches]
        rows = torch.cat([torch.empty(0, self._bundle.network.pooled_size), *pooled])
        return joint_space.image_embeddings(self._bundle, rows).numpy()

    def caption(
        self, images: Images, *, batch_size: int = 32, **decoding: int | float | str | None
    ) -> list[str]:
        """A caption per image.

        Takes `beam_size` (5), or `nucleus_size` and `seed` to sample; `prompt`; `max_steps`.
        """
        return [c.text for c in self.caption_with_scores(images, batch_size=batch_size, **decoding)]

    def caption_with_scores(
        self, images: Images, *, batch_size: int = 32, **decoding: int | float | str | None
    ) -> list[Caption]:
        """As `caption`, with each caption's log-probability."""
        config = decoding_config(**decoding)
        return [
            Caption(self._bundle.require_tokenizer().decode(tokens), log_prob)
            for batch in encode_images(self._bundle, images, batch_size, self._device)
            for tokens, log_prob in write_captions(self._bundle, batch, config)
        ]

    def embed_text(self, texts: str | Iterable[str]) -> NDArray[np.float32]:
        """A unit vector per text."""
        texts = joint_space.checked_texts(texts)
        joint_space.check_readable(self._bundle, texts, self._warn)
        return joint_space.text_embeddings(self._bundle, texts).numpy()

    def similarity(
        self, images: Images, texts: str | Iterable[str], *, batch_size: int = 32
    ) -> NDArray[np.float32]:
        """Cosines: a row per image, and a column per text."""
        columns = self.embed_text(texts).T
        return self.embed(images, batch_size=batch_size) @ columns

    def classify(
        self,
        images: Images,
        labels: Iterable[str],
        *,
        templates: str | Sequence[str] = DEFAULT_TEMPLATE,
        batch_size: int = 32,
    ) -> list[str]:
        """The likeliest label of each image. A label is read in each template, in place of {}."""
        found = self.classify_with_scores(
            images, labels, templates=templates, batch_size=batch_size
        )
        return [own.label for own in found]

    def classify_with_scores(
        self,
        images: Images,
        labels: Iterable[str],
        *,
        templates: str | Sequence[str] = DEFAULT_TEMPLATE,
        batch_size: int = 32,
    ) -> list[Classified]:
        """As `classify`, with every label's probability."""
        classify = joint_space.classifier(self._bundle, labels, templates, self._warn)
        return classify(self.embed(images, batch_size=batch_size))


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
    remaining = each_image(images, preprocessing.pixel_range)
    while crops := [preprocessing.resize(image) for image in islice(remaining, batch_size)]:
        normalized = preprocessing.normalize(stack_pixels(crops), device)
        yield Batch(normalized, bundle.network.features(normalized), crops)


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
