"""The methods of a captioner."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from capsight.config.sections.tasks import DecodingConfig
from capsight.models.backbones.base import Features
from capsight.models.family import (
    Annotation,
    Annotations,
    Family,
    Generated,
    checked_prompt,
    sampling_seed,
)
from capsight.models.hardware import to_device
from capsight.models.virtex.attention_maps import attention_maps, maps_by_word
from capsight.models.virtex.decoding import beam_search, nucleus_sampling
from capsight.utils.batching import batched

_CAPTIONS_AT_A_TIME = 256


class Captioner(Family):
    def generate(
        self, feature_map: Tensor, images: Tensor, decoding: DecodingConfig
    ) -> list[Generated]:
        head, prompt = self.network.textual, self._prompt(decoding)
        limit = self.network.architecture.max_length
        if decoding.max_steps:
            limit = min(limit, 1 + len(prompt) + decoding.max_steps)
        if decoding.name == "beam_search":
            found = beam_search(head, feature_map, decoding.beam_size, limit, prompt)
        else:
            seeds = [sampling_seed(image, decoding) for image in images]
            found = nucleus_sampling(head, feature_map, decoding.nucleus_size, limit, seeds, prompt)
        return [Generated(self.tokenizer.decode(ids), log_prob, ids) for ids, log_prob in found]

    def check_decoding(self, decoding: DecodingConfig) -> None:
        self._prompt(decoding)

    def _prompt(self, decoding: DecodingConfig) -> list[int]:
        room = self.network.architecture.max_length - 2
        return checked_prompt(self.tokenizer.encode_prompt(decoding.prompt), room)

    def describe(
        self, features: Features, images: Tensor, annotations: Annotations, decoding: DecodingConfig
    ) -> list[str]:
        return [caption.text for caption in self.generate(features.map, images, decoding)]

    def attention(self, feature_map: Tensor, caption: Generated) -> list[tuple[str, Tensor]]:
        maps = attention_maps(self.network.textual, feature_map, caption.tokens)
        return maps_by_word(list(map(self.tokenizer.piece, caption.tokens)), maps)

    def likelihood_scorer(self, captions: Sequence[Annotation]) -> Callable[[Tensor], Tensor]:
        objective: Any = self.network.objective
        groups = [objective.targets([group]) for group in batched(captions, _CAPTIONS_AT_A_TIME)]

        def score(feature_map: Tensor) -> Tensor:
            groups[:] = to_device(groups, feature_map.device)
            rows = [objective.log_likelihoods(self.network, feature_map, g) for g in groups]
            return torch.cat(rows)

        return score
