"""Next-token prediction, forwards or in both directions (VirTex)."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from capsight.config.schema import OBJECTIVE_OPTIONS, TrainConfig
from capsight.config.tokens import MASK, SPECIAL_PIECES
from capsight.models.backbones.base import Features
from capsight.models.family import Annotations, Family
from capsight.models.network import Network
from capsight.models.objective import Ids, Objective, joined
from capsight.models.virtex.family import Captioner
from capsight.models.virtex.heads import NO_LABEL, TextHead
from capsight.models.virtex.packing import Grid, Packed, filled, pack
from capsight.models.virtex.transformer import Decoder

_PARALLEL = 1


class Bags(NamedTuple):
    """Tokens to be told from an image's mean feature, each with its weight in the loss."""

    images: Tensor
    tokens: Tensor
    weights: Tensor


class CaptionTargets(NamedTuple):
    inputs: Tensor
    """(directions, tokens): what each decoder reads."""
    labels: Tensor
    layout: Packed
    terms: int
    bags: Bags | None = None
    loss_chunk_size: int | None = None


class Captioning(Objective):
    family: ClassVar[type[Family]] = Captioner
    train_options: ClassVar[tuple[str, ...]] = tuple(OBJECTIVE_OPTIONS)
    fixed_settings: ClassVar[tuple[str, ...]] = ("head.heads",)
    original_head: ClassVar[Literal["transformer", "none"] | None] = "transformer"
    directions: ClassVar[tuple[str, ...]] = ("captioning_forward",)

    def heads(self, width: int) -> dict[str, nn.Module]:
        return {"textual": TextHead.of(self.architecture, width)}

    def decoders(self, network: Network) -> list[Decoder]:
        return [network.textual.transformer]

    def targets(self, annotations: Annotations) -> CaptionTargets:
        captions = [caption.tokens for of_image in annotations for caption in of_image]
        ways = [captions, [caption[::-1] for caption in captions]][: len(self.directions)]
        labels = torch.stack([joined(caption[1:] for caption in texts) for texts in ways])
        inputs = torch.stack([joined(caption[:-1] for caption in texts) for texts in ways])
        layout = pack([len(c) - 1 for c in captions]).sharing_images(list(map(len, annotations)))
        return CaptionTargets(inputs, labels, layout, labels.shape[1])

    def training_targets(
        self, config: TrainConfig, some_captions: Callable[[], Sequence[Ids]]
    ) -> Callable[[Annotations], CaptionTargets]:
        captions = some_captions() if config.token_term else []
        rarity = inverse_frequencies(captions, self.architecture.vocabulary_size)
        return partial(self._with_extras, config, rarity)

    def _with_extras(
        self, config: TrainConfig, rarity: NDArray[np.float64], annotations: Annotations
    ) -> CaptionTargets:
        targets = Captioning.targets(self, annotations)
        if config.parallel_share:
            hidden = _predicted_in_parallel(annotations, config.parallel_share)
            targets = targets._replace(inputs=targets.inputs.masked_fill(hidden, MASK))
        if config.token_term:
            targets = targets._replace(bags=token_bags(annotations, rarity, config.token_term))
        if config.compile == "all":
            layout = targets.layout.bucketed(
                self.architecture.max_length, config.length_bucketing.enabled
            )
            rows = len(layout.captions.slots)
            inputs = filled(targets.inputs, rows, MASK)
            labels = filled(targets.labels, rows, NO_LABEL)
            targets = targets._replace(inputs=inputs, labels=labels, layout=layout)
        return targets._replace(loss_chunk_size=config.loss_chunk_size)

    def _decoded(
        self, network: Network, feature_map: Tensor, targets: Any
    ) -> Iterator[tuple[str, Tensor]]:
        head, layout = network.textual, targets.layout
        image = head.project(feature_map)
        embedded = head.embedding(targets.inputs, layout.positions)
        ways = zip(self.directions, self.decoders(network), embedded, strict=True)
        for name, decoder, rows in ways:
            yield name, decoder(rows, layout, decoder.memorize(image))

    def logits(self, network: Network, feature_map: Tensor, targets: Any) -> dict[str, Tensor]:
        """The logits for each direction, a row per token."""
        decoded = self._decoded(network, feature_map, targets)
        return {name: network.textual.output(hidden) for name, hidden in decoded}

    def _token_losses(
        self, network: Network, feature_map: Tensor, targets: Any
    ) -> dict[str, Tensor]:
        head, smoothing = network.textual, self.smoothing(network)
        return {
            name: head.loss_sum(hidden, targets.labels[way], smoothing, targets.loss_chunk_size)
            for way, (name, hidden) in enumerate(self._decoded(network, feature_map, targets))
        }

    def loss_sums(self, network: Network, features: Features, targets: Any) -> dict[str, Tensor]:
        sums = network.run_head(self._token_losses, features.map, targets)
        if targets.bags:
            images, tokens, weights = targets.bags
            mean = Features.averaged(features.map).pooled
            log_probs = network.textual.bag_logits(mean).float().log_softmax(dim=1)
            sums["tokens"] = -(log_probs[images, tokens] * weights).sum()
        return sums

    def log_likelihoods(
        self, network: Network, one_map: Tensor, captions: CaptionTargets
    ) -> Tensor:
        """Each caption's log-likelihood given one image, summed over tokens and directions."""
        every = torch.arange(len(captions.layout.captions.slots), device=one_map.device)
        on_one_image = Grid(torch.ones_like(every[None], dtype=torch.bool), every)
        layout = captions.layout._replace(images=on_one_image)
        parts = self.logits(network, one_map[None], captions._replace(layout=layout))
        losses = [
            cross_entropy(logits, labels, reduction="none")
            for logits, labels in zip(parts.values(), captions.labels, strict=True)
        ]
        return -layout.captions.padded(torch.stack(losses, dim=1)).sum(dim=(1, 2))


class Bicaptioning(Captioning):
    """The backward direction shares the projection, the embedding and the output."""

    directions = ("captioning_forward", "captioning_backward")

    def heads(self, width: int) -> dict[str, nn.Module]:
        forward, backward = super().heads(width), Decoder(self.architecture.model.head)
        return forward | {"backward_textual": nn.ModuleDict({"transformer": backward})}

    def decoders(self, network: Network) -> list[Decoder]:
        return [network.textual.transformer, network.backward_textual["transformer"]]


def inverse_frequencies(captions: Sequence[Ids], pieces: int) -> NDArray[np.float64]:
    """The inverse frequency of each piece, over these captions (SuperClass: Huang et al., 2024)."""
    holding = np.bincount(
        [token for caption in captions for token in set(caption)], minlength=pieces
    )
    weights = np.log((1 + len(captions)) / (1 + holding))
    weights[: len(SPECIAL_PIECES)] = 0
    return weights


def token_bags(annotations: Annotations, rarity: NDArray[np.float64], weight: float) -> Bags:
    """An image counts by its tokens, so that the term shares the captions' denominator."""
    images, tokens, weights = [], [], []
    for number, captions in enumerate(annotations):
        distinct, counts = np.unique(
            np.concatenate([n.tokens for n in captions]), return_counts=True
        )
        shares, terms = rarity[distinct] * counts, counts.sum() - len(captions)
        images += [number] * len(distinct)
        tokens += distinct.tolist()
        weights += (shares * weight * terms / max(shares.sum(), 1e-9)).tolist()
    return Bags(*map(torch.tensor, (images, tokens, weights)))


def _predicted_in_parallel(annotations: Annotations, share: float) -> Tensor:
    """Some captions are shown only masks, so that each token must come from the image alone.

    As in CapPa (Tschannen et al., 2023), but still causal: masks have nothing to tell each other.
    """
    is_hidden: list[bool] = []
    for captions in annotations:
        draws = np.random.default_rng([*captions[0].seed, _PARALLEL]).random(len(captions))
        for caption, draw in zip(captions, draws.tolist(), strict=True):
            is_hidden += [draw < share] * (len(caption.tokens) - 1)
    return torch.tensor(is_hidden)
