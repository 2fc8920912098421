"""The baseline: the published recipe in plain PyTorch. It shares only the tokenizer with capsight.

It takes what a careful person would: a causal hint for attention, torch's default optimiser
kernels, and cuDNN's benchmarking.
"""

import copy
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset
from torchvision import transforms

from capsight.config.schema import Config
from capsight.config.tokens import END, START
from capsight.data.text.tokenizer import Tokenizer

PADDING = 0
Batch = tuple[Tensor, Tensor, Tensor]
"""Float images, padded captions, and the same reversed."""


def augmentation(size: int, flip: bool) -> transforms.Compose:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, scale=(0.2, 1.0)),
            *([transforms.RandomHorizontalFlip()] if flip else []),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )


class CaptionedFiles(Dataset[tuple[Tensor, Tensor]]):
    def __init__(
        self, samples: Sequence[tuple[Path, list[str]]], tokenizer: Tokenizer, size: int
    ) -> None:
        self._samples, self._tokenizer, self._augment = (
            samples,
            tokenizer,
            augmentation(size, False),
        )

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        path, captions = self._samples[index]
        image, caption = self._augment(Image.open(path).convert("RGB")), random.choice(captions)
        if random.random() < 0.5:
            other = {"left": "right", "right": "left"}
            image, caption = (
                image.flip(2),
                re.sub(r"\b(left|right)\b", lambda m: other[m[0]], caption),
            )
        return image, torch.tensor(self._tokenizer.encode(caption, 30))


def collate(samples: list[tuple[Tensor, Tensor]]) -> Batch:
    images, captions = zip(*samples, strict=True)
    forward, backward = (
        pad_sequence(list(item), batch_first=True, padding_value=PADDING)
        for item in (captions, [caption.flip(0) for caption in captions])
    )
    return torch.stack(images), forward, backward


class Bicaptioner(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        head, pieces = config.model.head, config.vocabulary.pieces
        resnet = torchvision.models.get_model(config.model.backbone.name, zero_init_residual=True)
        self.cnn = nn.Sequential(*list(resnet.children())[:-2])
        self.projection = nn.Linear(resnet.fc.in_features, head.width)
        self.words = nn.Embedding(pieces, head.width)
        self.positions = nn.Embedding(config.tokenize.max_length, head.width)
        self.norm, self.dropout = nn.LayerNorm(head.width, eps=1e-8), nn.Dropout(head.dropout)
        layer = nn.TransformerDecoderLayer(
            head.width, head.heads, head.feedforward, head.dropout, "gelu", batch_first=True
        )
        decoder = nn.TransformerDecoder(layer, head.layers)
        self.decoders = nn.ModuleList([decoder, copy.deepcopy(decoder)])
        self.output = nn.Linear(head.width, pieces)
        self.output.weight = self.words.weight
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2 and not name.startswith("cnn"):
                nn.init.normal_(parameter, std=head.init_std)

    def logits(self, feature_map: Tensor, tokens: Tensor, direction: int) -> Tensor:
        image = self.projection(feature_map.flatten(2).transpose(1, 2))
        places = torch.arange(tokens.shape[1], device=tokens.device)
        text = self.dropout(self.norm(self.words(tokens) + self.positions(places)))
        hidden = self.decoders[direction](
            text,
            image,
            tgt_mask=places[None] > places[:, None],
            tgt_key_padding_mask=tokens == PADDING,
            tgt_is_causal=True,
        )
        return self.output(hidden)

    def forward(self, images: Tensor, *directions: Tensor) -> Tensor:
        feature_map = self.cnn(images)
        losses = [
            cross_entropy(
                self.logits(feature_map, tokens, number)[:, :-1].flatten(0, 1),
                tokens[:, 1:].flatten(),
                ignore_index=PADDING,
            )
            for number, tokens in enumerate(directions)
        ]
        return losses[0] + losses[1]


class Trainer:
    def __init__(self, config: Config, device: torch.device, half: bool) -> None:
        torch.backends.cudnn.benchmark = True
        self.model, self._device, self._half = Bicaptioner(config).to(device), device, half
        groups: list[dict[str, Any]] = [
            {
                "params": [parameter],
                "lr": 1e-4,  # As in the warm-up.
                "weight_decay": 1e-4 * (name.startswith("cnn") or parameter.dim() > 1),
            }
            for name, parameter in self.model.named_parameters()
        ]
        self._optimizer = torch.optim.SGD(groups, momentum=0.9)
        self._scaler = torch.GradScaler(device.type, enabled=half)
        self._slow = [parameter.detach().clone() for parameter in self.model.parameters()]
        self._updates = 0

    def step(self, batch: Batch) -> Tensor:
        self._optimizer.zero_grad()
        with torch.autocast(self._device.type, torch.float16, enabled=self._half):
            loss = self.model(*(part.to(self._device, non_blocking=True) for part in batch))
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 10.0)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._updates += 1
        if self._updates % 5 == 0:
            for slow, parameter in zip(self._slow, self.model.parameters(), strict=True):
                parameter.data.copy_(slow.lerp_(parameter.data, 0.5))
        return loss.detach()


@torch.no_grad()
def beam_search(model: Bicaptioner, feature_map: Tensor, beam_size: int, max_length: int) -> Tensor:
    """With no cache: each step runs the decoder on every beam's whole caption so far."""
    images, device = len(feature_map), feature_map.device
    rows = torch.arange(images, device=device)[:, None]
    beams = torch.full((images, 1, 1), START, device=device)
    scores = torch.zeros(images, 1, device=device)
    while beams.shape[2] < max_length and not (beams[:, :, -1] == END).all():
        tokens, seen = beams.flatten(0, 1), feature_map.repeat_interleave(beams.shape[1], dim=0)
        log_probs = model.logits(seen, tokens, 0)[:, -1].log_softmax(dim=1)
        log_probs.scatter_(1, tokens[:, -1:], -torch.inf)
        has_ended = tokens[:, -1] == END
        log_probs[has_ended] = -torch.inf
        log_probs[has_ended, END] = 0
        scores, picks = (scores.view(-1, 1) + log_probs).view(images, -1).topk(beam_size)
        parents, chosen = picks // log_probs.shape[1], picks % log_probs.shape[1]
        beams = torch.cat([beams[rows, parents], chosen[:, :, None]], dim=2)
    return beams[:, 0]
