"""The names of the backbones. Torch is imported only when a name needs it."""

from capsight.errors import CapsightError, suggestion

NARROW_RESNET = "narrow_resnet8"
_RESNET_FAMILY = ("resnet", "resnext", "wide_resnet")


def torchvision_names() -> list[str]:
    import torchvision

    models = torchvision.models.list_models(torchvision.models)
    return [name for name in models if name.startswith(_RESNET_FAMILY)]


def check_backbone_name(name: str) -> None:
    if name != NARROW_RESNET and name not in torchvision_names():
        hint = suggestion(name, [NARROW_RESNET, *torchvision_names()])
        raise CapsightError(f"model.backbone.name: there is no backbone {name}. {hint}")
