"""An objective: among a batch's captions, find the image's own by the mean of its words."""

from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from capsight.extend import Annotations, Features, Network, Section, WholeBatchObjective


class ContrastSettings(Section):
    temperature: float = Field(default=0.1, gt=0)


class Words(NamedTuple):
    tokens: Tensor
    starts: Tensor
    terms: int


class WordContrast(WholeBatchObjective):
    Settings = ContrastSettings
    reads_map = False

    def heads(self, width: int) -> dict[str, nn.Module]:
        return {"words": nn.EmbeddingBag(self.architecture.vocabulary_size, width)}

    def targets(self, annotations: Annotations) -> Words:
        captions = [torch.tensor(annotation[0].tokens) for annotation in annotations]
        starts = torch.tensor([0, *map(len, captions[:-1])]).cumsum(dim=0)
        return Words(torch.cat(captions), starts, terms=len(captions))

    def embeddings(self, network: Network, features: Features, targets: Words) -> dict[str, Tensor]:
        texts = network.words(targets.tokens, targets.starts)
        return {"images": normalize(features.pooled), "texts": normalize(texts)}

    def batch_loss(self, embeddings: dict[str, Tensor]) -> dict[str, Tensor]:
        logits = embeddings["images"] @ embeddings["texts"].T / self.settings.temperature
        return {"contrast": cross_entropy(logits, torch.arange(len(logits), device=logits.device))}
