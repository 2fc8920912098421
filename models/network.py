"""A backbone and its head, under the parameter names of the original VirTex."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from capsight.errors import CapsightError
from capsight.models.architecture import Architecture
from capsight.models.backbones.base import build_backbone, feature_size, pool
from capsight.models.hardware import place
from capsight.models.targets import Targets
from capsight.models.text.heads import LinearHead, TextHead
from capsight.models.text.transformer import Decoder


class Network(nn.Module):
    textual: TextHead | LinearHead | None

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        config, outputs = architecture.model, architecture.vocabulary_size
        backbone = build_backbone(config.backbone, architecture.image_size)
        self.feature_size = feature_size(backbone, architecture.image_size)
        self.visual = nn.ModuleDict({"cnn": backbone.requires_grad_(not config.backbone.frozen)})
        if not outputs:
            self.textual = None
        elif config.classifies:
            self.textual = LinearHead(config.classifier, self.feature_size, outputs)
        else:
            self.textual = TextHead(
                config.head, self.feature_size, outputs, architecture.max_length
            )
        # The backward direction shares the projection, embedding and output.
        self.backward_textual = nn.ModuleDict()
        if outputs and config.objective == "bicaptioning":
            self.backward_textual["transformer"] = Decoder(config.head)
        self.train()

    @property
    def backbone(self) -> nn.Module:
        return self.visual["cnn"]

    @property
    def captioner(self) -> TextHead:
        if isinstance(self.textual, TextHead) and self.architecture.model.writes_captions:
            return self.textual
        kind = (
            f"trained by {self.architecture.model.objective}"
            if self.textual
            else "a backbone alone"
        )
        raise CapsightError(f"This model is {kind}, so it writes no captions. It can embed images.")

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.architecture.model.backbone.frozen:
            self.backbone.eval()  # Or its batch norm would keep drifting.
        return self

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        return self.loss_sums(self.backbone(images), targets)

    def loss_sums(self, feature_map: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Sums, to be divided by `targets.terms`: any split of a batch gives the same loss."""
        smoothing = self.architecture.model.label_smoothing if self.training else 0.0
        parts, sums = self.logits(feature_map, targets), {}
        for (name, logits), labels in zip(parts.items(), targets.labels, strict=True):
            if targets.weights is None:
                sums[name] = cross_entropy(
                    logits, labels, reduction="sum", label_smoothing=smoothing
                )
            else:
                each = cross_entropy(
                    logits[targets.scored], labels, reduction="none", label_smoothing=smoothing
                )
                sums[name] = (each * targets.weights).sum()
        if targets.bags:
            images, tokens, weights = targets.bags
            log_probs = self.captioner.bag_logits(pool(feature_map)).float().log_softmax(dim=1)
            sums["tokens"] = -(log_probs[images, tokens] * weights).sum()
        return sums

    def logits(self, feature_map: Tensor, targets: Targets) -> dict[str, Tensor]:
        """By part of the loss: a row per scored token, or for a classifier per image."""
        head, layout = self.textual, targets.layout
        if isinstance(head, LinearHead):
            return {"classification": head(pool(feature_map))}
        assert head is not None
        assert layout is not None
        names = ["captioning_forward", "captioning_backward"] if layout.causal else ["masked_lm"]
        decoders = [head.transformer, *self.backward_textual.values()]
        image = head.project(feature_map)
        embedded = head.embedding(targets.inputs, layout.positions)
        logits = {}
        for name, decoder, rows in zip(names, decoders, embedded, strict=False):
            assert isinstance(decoder, Decoder)
            hidden = decoder(rows, layout, decoder.memorize(image))
            logits[name] = head.output(hidden if targets.scored is None else hidden[targets.scored])
        return logits

    def place(self, device: torch.device) -> Self:
        return place(self, device)


def build_network(architecture: Architecture, seed: int) -> Network:
    """The starting weights depend on the seed alone; the caller's random state is untouched."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Network(architecture)
