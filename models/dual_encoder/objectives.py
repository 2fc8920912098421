"""Images and texts in one space (CLIP, SigLIP): alone, or beside captioning (as in CoCa)."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from capsight.config.schema import TrainConfig
from capsight.config.sections.model import ContrastiveConfig, ModelConfig
from capsight.config.sections.tasks import DEFAULT_TEMPLATE
from capsight.config.sections.towers import FROM_SCRATCH, PAIRED, TextTowerConfig
from capsight.models.backbones.base import Features
from capsight.models.dual_encoder.family import CaptioningDualEncoder, DualEncoder
from capsight.models.dual_encoder.losses import sigmoid_loss, softmax_loss
from capsight.models.dual_encoder.text_encoder import TextEncoder
from capsight.models.dual_encoder.texts import Texts, embed_texts, text_inputs
from capsight.models.family import Annotation, Annotations, Family
from capsight.models.network import Network
from capsight.models.objective import Ids, WholeBatchObjective
from capsight.models.published.text_tower import Logits
from capsight.models.published.transformers_models import PAIRS
from capsight.models.virtex.captioning import Captioning

_FIRST_BIAS = -10.0
"""SigLIP's: most pairs are negatives."""
_QUERY_WEIGHT = 0.5


class PairTargets(NamedTuple):
    texts: Texts
    ids: Tensor
    """Equal for equal captions."""
    counts: Tensor
    """The number of each image's captions."""
    terms: int
    captions: Any = None
    queries: "ShortQueries | None" = None


class ShortQueries(NamedTuple):
    distinct: Texts
    places: Tensor
    """The place among those of each image's queries, one image after another."""
    ids: Tensor
    counts: Tensor


class Projection(nn.Module):
    """A linear layer, with an MLP beside it. For a pair, they start at zero, and are residual."""

    def __init__(self, inputs: int, config: ContrastiveConfig) -> None:
        super().__init__()
        self._is_residual = config.text_tower.name == PAIRED
        outputs = inputs if self._is_residual else config.width
        self.dropout = nn.Dropout(config.dropout)
        self.linear = nn.Linear(inputs, outputs)
        self.mlp = None
        if config.hidden:
            self.mlp = nn.Sequential(
                nn.Linear(inputs, config.hidden),
                nn.GELU(),
                nn.Dropout(config.dropout),
                nn.Linear(config.hidden, outputs, bias=False),
            )
            nn.init.zeros_(self.mlp.get_parameter("3.weight"))
        for parameter in self.linear.parameters() if self._is_residual else ():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        # To unit variance, so that one rate suits any tower.
        features = normalize(features.float()) * math.sqrt(features.shape[1])
        dropped = self.dropout(features)
        projected = self.linear(dropped).float() + (self.mlp(dropped) if self.mlp else 0)
        return normalize(features + projected if self._is_residual else projected)


class ContrastiveHead(nn.Module):
    def __init__(
        self, config: ContrastiveConfig, widths: tuple[int, int], published: Logits | None
    ) -> None:
        super().__init__()
        self.image, self.text = (Projection(width, config) for width in widths)
        self.width = self.image.linear.out_features
        log_scale, bias = published or (-math.log(config.temperature), None)
        self.log_scale = nn.Parameter(torch.tensor(log_scale))
        if config.loss == "sigmoid":
            self.bias = nn.Parameter(torch.tensor(_FIRST_BIAS if bias is None else bias))


class Contrastive(WholeBatchObjective):
    family: ClassVar[type[Family]] = DualEncoder
    reads_map = False
    adapts: ClassVar[Mapping[str, str]] = dict.fromkeys(PAIRS, "search")
    train_options: ClassVar[tuple[str, ...]] = ("captions_per_image", "short_queries")
    fixed_settings: ClassVar[tuple[str, ...]] = ("contrastive.text_tower.name",)

    @classmethod
    def text_tower(cls, model: ModelConfig) -> TextTowerConfig | None:
        tower = model.contrastive.text_tower
        return None if tower.name == FROM_SCRATCH else tower

    @classmethod
    def needs_vocabulary(cls, model: ModelConfig) -> bool:
        return cls.text_tower(model) is None

    def as_published(self) -> tuple[ModelConfig, int]:
        """A published pair keeps both towers, with projections that change nothing yet."""
        model, outputs = super().as_published()
        if self._config.text_tower.name != PAIRED:
            return model, outputs
        tower = TextTowerConfig(name=PAIRED, frozen=self._config.text_tower.frozen)
        paired = ContrastiveConfig(text_tower=tower)
        return model.model_copy(update={"objective": "contrastive", "contrastive": paired}), 1

    def published_modules(self) -> tuple[str, ...]:
        is_paired = self._config.text_tower.name == PAIRED
        return (*super().published_modules(), *["contrastive"] * is_paired)

    @property
    def _config(self) -> ContrastiveConfig:
        return self.architecture.model.contrastive

    def heads(self, width: int) -> dict[str, nn.Module]:
        pooled_width, text_width, logits = self.inputs
        encoder = {} if text_width else {"text_encoder": TextEncoder(self.architecture)}
        widths = (pooled_width, text_width or self.architecture.model.head.width)
        return {**encoder, "contrastive": ContrastiveHead(self._config, widths, logits)}

    def targets(self, annotations: Annotations) -> PairTargets:
        queries = [[text for text in of_image if text.is_short_query] for of_image in annotations]
        annotations = [[text for text in each if not text.is_short_query] for each in annotations]
        captions = [caption for of_image in annotations for caption in of_image]
        ids, counts = list(map(_caption_id, captions)), list(map(len, annotations))
        return PairTargets(
            text_inputs(captions, bool(self.inputs.text_width)),
            torch.tensor(ids),
            torch.tensor(counts),
            len(counts),
            queries=_short_queries(queries) if any(queries) else None,
        )

    def embeddings(self, network: Network, features: Features, targets: Any) -> dict[str, Tensor]:
        head = network.contrastive
        images = head.image(features.pooled) * head.log_scale.exp()
        rows = {"images": images, "texts": embed_texts(network, targets.texts)}
        if self._config.loss == "sigmoid":
            rows["bias"] = head.bias.expand(len(images))
        if queries := targets.queries:
            rows["query_texts"] = embed_texts(network, queries.distinct)[queries.places]
            rows |= {"query_ids": queries.ids, "query_counts": queries.counts}
        return rows | {"ids": targets.ids, "counts": targets.counts}

    def batch_loss(self, embeddings: dict[str, Tensor]) -> dict[str, Tensor]:
        loss = sigmoid_loss if self._config.loss == "sigmoid" else softmax_loss
        # At a scale near 100, half precision would round the logits by tenths.
        with torch.autocast(embeddings["images"].device.type, enabled=False):
            losses = {"contrastive": self._config.weight * loss(embeddings)}
            # A loss apart: in one softmax, words would crowd out the captions that they come from.
            if "query_texts" in embeddings:
                queries = {name: embeddings[f"query_{name}"] for name in ("texts", "ids", "counts")}
                losses["short_queries"] = _QUERY_WEIGHT * loss(embeddings | queries)
            return losses


class ContrastiveCaptioning(Contrastive, Captioning):
    """Contrastive and captioning: both losses, from one pass of the backbone."""

    family = CaptioningDualEncoder
    reads_map = True
    train_options = Captioning.train_options
    fixed_settings = (*Captioning.fixed_settings, *Contrastive.fixed_settings)
    original_head = None

    @classmethod
    def needs_vocabulary(cls, model: ModelConfig) -> bool:
        return True

    def heads(self, width: int) -> dict[str, nn.Module]:
        return Captioning.heads(self, width) | Contrastive.heads(self, width)

    def targets(self, annotations: Annotations) -> Any:
        return self._both(partial(Captioning.targets, self), annotations)

    def training_targets(
        self, config: TrainConfig, some_captions: Callable[[], Sequence[Ids]]
    ) -> Callable[[Annotations], Any]:
        return partial(self._both, Captioning.training_targets(self, config, some_captions))

    def _both(
        self, captioning: Callable[[Annotations], Any], annotations: Annotations
    ) -> PairTargets:
        captions = captioning(annotations)
        return Contrastive.targets(self, annotations)._replace(
            captions=captions, terms=captions.terms
        )

    def separable_sums(
        self, network: Network, features: Features, targets: Any
    ) -> dict[str, Tensor]:
        return Captioning.loss_sums(self, network, features, targets.captions)


def _short_queries(by_image: Annotations) -> ShortQueries:
    queries = [query for of_image in by_image for query in of_image]
    distinct = {query.text: query for query in queries}
    places = {text: place for place, text in enumerate(distinct)}
    before, after = DEFAULT_TEMPLATE.split("{}")
    bare = (text.removeprefix(before).removesuffix(after) for text in distinct)
    ids = torch.tensor([_caption_id(Annotation([], [], [], text)) for text in bare])
    at = torch.tensor([places[query.text] for query in queries])
    counts = torch.tensor(list(map(len, by_image)))
    return ShortQueries(text_inputs(list(distinct.values()), True), at, ids[at], counts)


def _caption_id(annotation: Annotation) -> int:
    """Case, spacing and a full stop make no other caption."""
    text = " ".join(annotation.text.casefold().split()).rstrip(" .") or str(list(annotation.tokens))
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:7])
