"""What `capsight.load` returns. Imports no training code."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from capsight.config.sections.tasks import DEFAULT_TEMPLATE
from capsight.inference.bundle import Bundle
from capsight.inference.inputs import Images, each_image
from capsight.inference.predictor import (
    PredictionRequest,
    PredictionRow,
    Predictor,
    decoding_config,
)
from capsight.inference.texts import checked_texts
from capsight.utils.terminal import Report


class Caption(NamedTuple):
    text: str
    log_prob: float


class Classified(NamedTuple):
    label: str
    scores: dict[str, float]
    """Each label's probability, among those given."""


class Model:
    """Takes paths, folders, encoded bytes, PIL images, arrays and tensors, and keeps their order.

    No result depends on its batch.
    """

    def __init__(self, bundle: Bundle, device: str = "auto", warn: Report = warnings.warn) -> None:
        self._bundle, self._predictor = bundle, Predictor(bundle, device, warn)

    def _rows(self, images: Images, batch_size: int, **request: Any) -> Iterator[PredictionRow]:
        inputs = each_image(images, self._bundle.preprocessing.pixel_range)
        return self._predictor.rows(inputs, PredictionRequest(**request), batch_size=batch_size)

    @property
    def backbone(self) -> nn.Module:
        """The torch module from a normalised (N, 3, H, W) batch to its feature map."""
        return self._bundle.network.backbone

    def embed(self, images: Images, *, batch_size: int = 32) -> NDArray[np.float32]:
        """A row per image: pooled features, or a unit vector in the space of `embed_text`."""
        rows = [row["embedding"] for row in self._rows(images, batch_size)]
        return np.array(rows, np.float32).reshape(-1, self._bundle.family.embedding_size)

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
        """Like `caption`, with each caption's log-probability."""
        rows = self._rows(images, batch_size, decoding=decoding_config(**decoding))
        return [Caption(row["caption"], row["log_prob"]) for row in rows]

    def embed_text(self, texts: str | Iterable[str]) -> NDArray[np.float32]:
        """A unit vector per text."""
        return self._predictor.embed_texts(texts).numpy()

    def similarity(
        self, images: Images, texts: str | Iterable[str], *, batch_size: int = 32
    ) -> NDArray[np.float32]:
        """Cosines: a row per image, and a column per text."""
        columns = self.embed_text(texts).T
        return self.embed(images, batch_size=batch_size) @ columns

    def classify(
        self,
        images: Images,
        labels: Iterable[str] | None = None,
        *,
        templates: str | Sequence[str] = DEFAULT_TEMPLATE,
        batch_size: int = 32,
    ) -> list[str]:
        """The likeliest label of each image, or without labels, a classifier's likeliest class.

        A label is read in each template, in place of {}.
        """
        found = self.classify_with_scores(
            images, labels, templates=templates, batch_size=batch_size
        )
        return [result.label for result in found]

    def classify_with_scores(
        self,
        images: Images,
        labels: Iterable[str] | None = None,
        *,
        templates: str | Sequence[str] = DEFAULT_TEMPLATE,
        batch_size: int = 32,
    ) -> list[Classified]:
        """Like `classify`, with every label's probability."""
        # No label is too few, as one is. An empty tuple would ask for a classifier's classes.
        names = () if labels is None else tuple(checked_texts(labels, "label")) or ("none",)
        forms = tuple(checked_texts(templates, "template"))
        rows = self._rows(images, batch_size, labels=names, templates=forms)
        return [Classified(row["label"], row["scores"]) for row in rows]
