"""Texts in the form that a text tower reads, and their way through that tower."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from capsight.models.family import Annotation
from capsight.models.network import Network


class Texts(NamedTuple):
    """Texts in the one form that the text tower at hand reads."""

    features: Tensor | None = None
    strings: Sequence[str] = ()
    tokens: Tensor | None = None
    is_real: Tensor | None = None


def text_inputs(captions: Sequence[Annotation], is_published: bool) -> Texts:
    """A published tower tokenizes its texts itself."""
    if cached := [c.text_features for c in captions if c.text_features is not None]:
        return Texts(features=torch.stack(cached))
    if is_published:
        return Texts(strings=[caption.text for caption in captions])
    tokens = pad_sequence([torch.tensor(caption.tokens) for caption in captions], True, -1)
    return Texts(tokens=tokens.clamp(min=0), is_real=tokens >= 0)


def embed_texts(network: Network, texts: Texts) -> Tensor:
    features = texts.features
    if features is None and network.towers.text:
        features = network.text_tower(texts.strings)
    elif features is None:
        features = network.text_encoder(texts.tokens, texts.is_real)
    return network.contrastive.text(features)
