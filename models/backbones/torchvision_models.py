"""torchvision's CNNs, without their classifiers."""

import copy
import re
from collections import OrderedDict
from itertools import takewhile
from typing import Any, Self

import torchvision
from torch import nn

from capsight.config.sections.towers import BackboneConfig
from capsight.errors import CapsightError, suggestion
from capsight.models.backbones.base import PixelStatistics, SequentialBackbone, State
from capsight.plugins import BACKBONES

_CLASSIFIER_PARTS = ("avgpool", "fc", "classifier")
_AUXILIARY_PARTS = ("AuxLogits", "aux1", "aux2")
_INCEPTIONS = ("googlenet", "inception_v3")
_TRANSFORMERS = ("vit_", "swin_", "maxvit_")
_OLD_DENSENET_NAME = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")


def torchvision_names() -> list[str]:
    models = torchvision.models.list_models(torchvision.models)
    return [name for name in models if not name.startswith(_TRANSFORMERS)]


def published_weights(name: str) -> Any:
    """The first ImageNet weights, as the original uses."""
    choices = torchvision.models.get_model_weights(name)
    return getattr(choices, "IMAGENET1K_V1", choices.DEFAULT)


class TorchvisionBackbone(SequentialBackbone):
    library = "torchvision"
    _empty_state: State

    @classmethod
    def check(cls, config: BackboneConfig) -> None:
        if (name := config.name) not in torchvision_names():
            hint = suggestion(name, [*BACKBONES.names(), *torchvision_names()])
            hint += " If it is a plug-in's, install that package."
            if name.startswith(_TRANSFORMERS):
                hint = "Transformers come from timm, as in timm/vit_base_patch16_224."
            raise CapsightError(f"model.backbone.name: there is no backbone {name}. {hint}")

    @classmethod
    def build(cls, config: BackboneConfig, image_size: int) -> Self:
        if config.name.startswith(("resnet", "resnext", "wide_resnet")):
            return cls._of(config.name, zero_init_residual=True)
        options = {"aux_logits": False, "init_weights": True} if config.name in _INCEPTIONS else {}
        return cls._of(config.name, **options)

    @classmethod
    def published(cls, config: BackboneConfig, image_size: int) -> Self:
        return cls._of(config.name, weights=published_weights(config.name))

    @classmethod
    def _of(cls, name: str, **options: Any) -> Self:
        """Each of these models runs its children in order; we keep the ones before pooling."""
        model = torchvision.models.get_model(name, **options)
        children = takewhile(
            lambda child: child[0] not in _CLASSIFIER_PARTS, model.named_children()
        )
        body = OrderedDict((key, part) for key, part in children if key not in _AUXILIARY_PARTS)
        if isinstance(model, torchvision.models.DenseNet):
            body["relu"] = nn.ReLU()  # It has this one in `forward` only.
        backbone = cls(body)
        # It carries the modules' versions, without which an MNASNet is taken for an older design.
        backbone._empty_state = model.state_dict()
        backbone._empty_state.clear()
        if name in _INCEPTIONS:
            # They renormalise inside the model; here the preprocessing does it.
            backbone.published_statistics = PixelStatistics((0.5,) * 3, (0.5,) * 3)
        return backbone

    @classmethod
    def without_classifier(cls, name: str, state: State) -> State:
        dropped = tuple(f"{part}." for part in (*_CLASSIFIER_PARTS, *_AUXILIARY_PARTS))
        kept = (item for item in state.items() if not item[0].startswith(dropped))
        return {_OLD_DENSENET_NAME.sub(r"\1\2", key): tensor for key, tensor in kept}

    def library_state(self) -> State:
        state = copy.copy(self._empty_state)
        state.update(self.state_dict())
        return state
