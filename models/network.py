"""A backbone and its head, under the parameter names of the original VirTex."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from capsight.config.schema import ModelConfig, Section
from capsight.models.backbones import build_backbone, feature_size
from capsight.models.heads import TextHead
from capsight.models.targets import Targets
from capsight.models.transformer import Decoder


class Architecture(Section):
    """All that is needed to build a network again."""

    model: ModelConfig
    vocabulary_size: int
    max_length: int
    image_size: int


class Network(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        config = architecture.model
        backbone = build_backbone(config.backbone)
        self.feature_size = feature_size(backbone, architecture.image_size)
        self.visual = nn.ModuleDict({"cnn": backbone})
        self.textual = TextHead(
            config.head, self.feature_size, architecture.vocabulary_size, architecture.max_length
        )
        # The backward direction shares the projection, embedding and output.
        self.backward_textual = nn.ModuleDict({"transformer": Decoder(config.head)})

    @property
    def backbone(self) -> nn.Module:
        return self.visual["cnn"]

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        return self.loss_sums(self.backbone(images), targets)

    def loss_sums(self, feature_map: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Sums, to be divided by `targets.terms`: any split of a batch gives the same loss."""
        decoders = {
            "captioning_forward": self.textual.transformer,
            "captioning_backward": self.backward_textual["transformer"],
        }
        image = self.textual.project(feature_map)
        embedded = self.textual.embedding(targets.inputs, targets.layout.positions)
        sums = {}
        for direction, (name, decoder) in enumerate(decoders.items()):
            assert isinstance(decoder, Decoder)
            hidden = decoder(embedded[direction], targets.layout, decoder.memorize(image))
            logits = self.textual.output(hidden)
            sums[name] = cross_entropy(logits, targets.labels[direction], reduction="sum")
        return sums

    def place(self, device: torch.device) -> "Network":
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self


def build_network(architecture: Architecture, seed: int) -> Network:
    """The starting weights depend on the seed alone; the caller's random state is untouched."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Network(architecture)
