"""Masked language modelling, conditioned on the image."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from capsight.config.schema import TrainConfig
from capsight.config.sections.model import MaskingConfig
from capsight.config.tokens import MASK, SPECIAL_PIECES
from capsight.models.backbones.base import Features
from capsight.models.family import Annotations
from capsight.models.hardware import to_device
from capsight.models.network import Network
from capsight.models.objective import Ids, Objective, joined
from capsight.models.virtex.heads import NO_LABEL, TextHead
from capsight.models.virtex.packing import Packed, filled, pack


class MaskedTargets(NamedTuple):
    inputs: Tensor
    scored: Tensor
    """The token that each label belongs to."""
    labels: Tensor
    layout: Packed
    terms: int
    loss_chunk_size: int | None = None


class MaskedLanguageModel(Objective):
    fixed_settings = ("head.heads",)
    original_head = "transformer"

    def heads(self, width: int) -> dict[str, nn.Module]:
        return {"textual": TextHead.of(self.architecture, width)}

    def targets(self, annotations: Annotations) -> MaskedTargets:
        masking, pieces = self.architecture.model.masking, self.architecture.vocabulary_size
        captions = [caption for of_image in annotations for caption in of_image]
        corruptions = [
            corrupt(annotation.tokens, masking, pieces, annotation.seed) for annotation in captions
        ]
        targets = masked_targets([annotation.tokens for annotation in captions], corruptions)
        return targets._replace(layout=targets.layout.sharing_images(list(map(len, annotations))))

    def training_targets(
        self, config: TrainConfig, some_captions: Callable[[], Sequence[Ids]]
    ) -> Callable[[Annotations], MaskedTargets]:
        return partial(self._for_training, config)

    def _for_training(self, config: TrainConfig, annotations: Annotations) -> MaskedTargets:
        targets = self.targets(annotations)._replace(loss_chunk_size=config.loss_chunk_size)
        if config.compile != "all":
            return targets
        layout = targets.layout.bucketed(
            self.architecture.max_length, config.length_bucketing.enabled
        )
        rows, proportion = len(layout.captions.slots), self.architecture.model.masking.proportion
        # Each caption's count is rounded up.
        most_scored = math.ceil(proportion * rows) + len(layout.captions.is_real)
        return targets._replace(
            inputs=filled(targets.inputs, rows, MASK),
            scored=filled(targets.scored, most_scored, 0),
            labels=filled(targets.labels, most_scored, NO_LABEL),
            layout=layout,
        )

    def _decoded(self, network: Network, feature_map: Tensor, targets: MaskedTargets) -> Tensor:
        head, layout = network.textual, targets.layout
        image, rows = head.project(feature_map), head.embedding(targets.inputs, layout.positions)
        return head.transformer(rows, layout, head.transformer.memorize(image))[targets.scored]

    def logits(self, network: Network, feature_map: Tensor, targets: MaskedTargets) -> Tensor:
        return network.textual.output(self._decoded(network, feature_map, targets))

    def _token_losses(
        self, network: Network, feature_map: Tensor, targets: Any
    ) -> dict[str, Tensor]:
        hidden, smoothing = self._decoded(network, feature_map, targets), self.smoothing(network)
        total = network.textual.loss_sum(hidden, targets.labels, smoothing, targets.loss_chunk_size)
        return {"masked_lm": total}

    def loss_sums(self, network: Network, features: Features, targets: Any) -> dict[str, Tensor]:
        return network.run_head(self._token_losses, features.map, targets)

    def describe(
        self,
        network: Network,
        features: Features,
        annotations: Annotations,
        as_text: Callable[[Ids], str],
    ) -> list[str]:
        """Each image's first caption, masked and filled in again."""
        targets = to_device(
            self.targets([of_image[:1] for of_image in annotations]), features.map.device
        )
        guesses = self.logits(network, features.map, targets).argmax(dim=1)
        filled = targets.inputs.index_copy(0, targets.scored, guesses)
        lengths = [len(of_image[0].tokens) for of_image in annotations]
        return [as_text(tokens.tolist()) for tokens in filled.split(lengths)]


def corrupt(caption: Ids, config: MaskingConfig, vocabulary_size: int, seed: Ids) -> dict[int, int]:
    """The picked positions, each with the token shown there: the mask, another, or its own."""
    random, inner = np.random.default_rng(seed), len(caption) - 2
    # Rounded first, or float error would make 0.07 of 100 tokens 8.
    count = math.ceil(round(config.proportion * inner, 9))
    shown = {}
    for position in sorted((1 + random.choice(inner, count, replace=False)).tolist()):
        draw = random.random()
        if count == 1 or draw < config.mask_probability:
            shown[position] = MASK
        elif draw < config.mask_probability + config.replace_probability:
            shown[position] = int(random.integers(len(SPECIAL_PIECES), vocabulary_size))
        else:
            shown[position] = caption[position]
    return shown


def masked_targets(captions: Sequence[Ids], corruptions: Sequence[dict[int, int]]) -> MaskedTargets:
    """Every picked position is scored, masked or not."""
    inputs: list[int] = []
    scored: list[int] = []
    for caption, shown in zip(captions, corruptions, strict=True):
        scored += [len(inputs) + position for position in shown]
        inputs += [shown.get(position, token) for position, token in enumerate(caption)]
    rows, layout = joined([scored]), pack([len(caption) for caption in captions], causal=False)
    return MaskedTargets(joined([inputs]), rows, joined(captions)[rows], layout, len(scored))
