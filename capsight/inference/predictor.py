"""The one predictor, behind Python's `Model`, the commands, batch prediction and serving."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from pydantic import ValidationError
from torch import Tensor

from capsight.config.sections.tasks import DEFAULT_TEMPLATE, DecodingConfig
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.encoders import BackboneEncoder
from capsight.inference.feature_cache import FeatureCache, FeatureTable
from capsight.inference.pixels import Input, Loaded, PixelBatch, opening, pixel_batches
from capsight.inference.texts import (
    checked_texts,
    class_embeddings,
    cut_texts,
    prompts,
    text_embeddings,
)
from capsight.models.family import likeliest_labels
from capsight.models.hardware import choose_hardware
from capsight.utils.terminal import Report, report, warn

PredictionRow = dict[str, Any]
"""An image's results by name: `embedding`, and whatever else was requested."""
Result = TypeVar("Result")
BATCH_SIZE = 32
CONTENT_KEY = "content_key"
"""The entry of a row that names its image's bytes in the feature cache."""


@dataclass(frozen=True)
class PredictionRequest:
    """The outputs that are wanted besides the embedding."""

    decoding: DecodingConfig | None = None
    """How to write `caption` and `log_prob`, if they are wanted."""
    labels: tuple[str, ...] | None = None
    """The choices for `label`, `score` and `scores`. If empty, a classifier's classes."""
    templates: tuple[str, ...] = (DEFAULT_TEMPLATE,)
    pooled: bool = False
    """Whether the backbone's pooled features take the place of the embedding."""


class ZeroShotHead(NamedTuple):
    labels: list[str]
    weights: Tensor


def decoding_config(**options: object) -> DecodingConfig:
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


class Predictor:
    """Runs a bundle on a device. No result depends on its batch."""

    def __init__(
        self,
        bundle: Bundle,
        device: str = "auto",
        warn: Report = warn,
        in_turn: Callable[..., Any] = operator.call,
        cache: FeatureCache | None = None,
    ) -> None:
        """Each use of the model goes through `in_turn`, so that a server can queue them.

        `cache` serves the images whose rows have a `CONTENT_KEY`.
        """
        self.bundle, self.device = bundle, choose_hardware(device).device
        self._warn, self._in_turn = warn, in_turn
        self._zero_shot = lru_cache(1)(self._class_weights)
        bundle.network.place(self.device).eval()
        self._cache = cache or FeatureCache((), 0, report)
        self._queries = FeatureCache((), 0, self._cache.report)
        self._queries.runners = self._cache.runners
        self.encoder = BackboneEncoder(self._cache, bundle.network, bundle.preprocessing)

    def cached_features(self, request: PredictionRequest) -> FeatureTable:
        """The images that need not be decoded for this request."""
        return FeatureTable() if request.decoding else self._cache.table(self.encoder.identity)

    def check(self, request: PredictionRequest, batch_size: int) -> ZeroShotHead | None:
        """Refuses what this model cannot do, before any image is read. Embeds any labels."""
        if batch_size < 1:
            raise CapsightError(f"batch_size cannot be {batch_size}. Give 1 or more.")
        if request.decoding:
            self.bundle.family.check_decoding(request.decoding)
        if request.labels:
            return self._zero_shot(request.labels, request.templates)
        if request.labels is not None:
            self.bundle.family.require("classify")
        return None

    def rows(
        self,
        inputs: Iterable[Input],
        request: PredictionRequest,
        load: Callable[[Input], Loaded[PredictionRow]] | None = None,
        batch_size: int = BATCH_SIZE,
        is_remote: Callable[[Input], bool] = lambda _: False,
        with_attention: bool = False,
        cached: FeatureTable | None = None,
    ) -> Iterator[PredictionRow]:
        """A row per input, in order.

        A row for which `load` gave no image is left as it is, unless its key is in `cached`.
        """
        head, view = self.check(request, batch_size), self.bundle.preprocessing
        loader: Any = load or opening(view)
        with self._cache.appending() as store:
            for batch in pixel_batches(inputs, loader, view, batch_size, self.device, is_remote):
                is_read = set(map(id, batch.read))
                known = [r for r in batch.keys if CONTENT_KEY in r and id(r) not in is_read]
                if known and cached is not None:
                    pooled = cached.rows([row[CONTENT_KEY] for row in known]).to(self.device)
                    _fill(known, self._in_turn(self._columns, pooled, request, head))
                if batch.read:
                    encode = partial(self._encoded, batch, request, head, with_attention)
                    pooled, columns = self._in_turn(encode)
                    _fill(batch.read, columns)
                    if self._cache.is_on_disk and CONTENT_KEY in batch.read[0]:
                        store(self.encoder.identity, [r[CONTENT_KEY] for r in batch.read], pooled)
                yield from batch.keys

    def embed_texts(self, texts: str | Iterable[str]) -> Tensor:
        texts = checked_texts(texts)
        self.bundle.family.require("encode_text")

        def embed(start: int) -> Tensor:
            if texts and not start and (warning := cut_texts(self.bundle, texts)):
                self._warn(warning)
            return text_embeddings(self.bundle, texts[start : start + BATCH_SIZE], self._queries)

        starts = range(0, len(texts) or 1, BATCH_SIZE)
        return torch.cat([self._in_turn(embed, start) for start in starts])

    @torch.no_grad()
    def _encoded(
        self,
        batch: PixelBatch[PredictionRow],
        request: PredictionRequest,
        head: ZeroShotHead | None,
        with_attention: bool,
    ) -> tuple[Tensor, dict[str, Any]]:
        """The batch's pooled features, and its columns."""
        family = self.bundle.family
        self.encoder.check(range(len(batch.images)), lambda places: [batch.images[places]])
        feature_map, pooled = self.encoder(batch.images)
        columns = self._columns(pooled, request, head)
        if request.decoding:
            captions = family.generate(feature_map, batch.images, request.decoding)
            columns["caption"], columns["log_prob"], _ = zip(*captions, strict=True)
            if with_attention:
                columns["crop"] = batch.crops
                columns["attention"] = list(map(family.attention, feature_map, captions))
        return pooled, columns

    @torch.no_grad()
    def _columns(
        self, pooled: Tensor, request: PredictionRequest, head: ZeroShotHead | None
    ) -> dict[str, Any]:
        family = self.bundle.family
        # A copy, or a class token would keep all its image's tokens in memory.
        embeddings = (pooled if request.pooled else family.encode_image(pooled)).to(
            "cpu", copy=True
        )
        columns: dict[str, Any] = {"embedding": embeddings.numpy()}
        if head:
            columns |= likeliest_labels(embeddings @ head.weights.T, head.labels)
        elif request.labels is not None:
            columns |= family.label_columns(pooled)
        return columns

    def _class_weights(self, labels: Sequence[str], templates: Sequence[str]) -> ZeroShotHead:
        templates = checked_texts(templates, "template")
        if len(names := list(dict.fromkeys(checked_texts(labels, "label")))) < 2:
            raise CapsightError(
                "There is nothing to choose between. Give two or more labels, as in cat,dog."
            )
        classes = class_embeddings(self.embed_texts(prompts(names, templates)), len(names))
        return ZeroShotHead(names, classes * self.bundle.family.logit_scale)


def _fill(rows: Sequence[PredictionRow], columns: dict[str, Any]) -> None:
    for place, row in enumerate(rows):
        row |= {name: values[place] for name, values in columns.items()}
