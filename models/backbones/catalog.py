"""The names of the backbones. Torch is imported only when a name needs it."""

from types import ModuleType

from capsight.config.exclusive_keys import RESNET_FAMILY
from capsight.config.schema import BackboneConfig
from capsight.errors import CapsightError, suggestion

NARROW_RESNET, VGG, BLIND = "narrow_resnet8", "cifar_vgg", "blind"
OWN_BACKBONES = (NARROW_RESNET, *RESNET_FAMILY, VGG, BLIND)
TIMM_PREFIX = "timm/"
_TRANSFORMERS = ("vit_", "swin_", "maxvit_")


def is_timm(name: str) -> bool:
    return name.startswith(TIMM_PREFIX)


def import_timm() -> ModuleType:
    try:
        import timm
    except ImportError as error:
        raise CapsightError("timm backbones need timm. Run `pip install timm`.") from error
    return timm


def torchvision_names() -> list[str]:
    import torchvision

    models = torchvision.models.list_models(torchvision.models)
    return [name for name in models if not name.startswith(_TRANSFORMERS)]


def check_backbone(config: BackboneConfig) -> None:
    name = config.name
    if name in OWN_BACKBONES:
        if config.pretrained:
            raise CapsightError(
                f"{name} has no published weights. Unset model.backbone.pretrained."
            )
        return
    if is_timm(name):
        timm = import_timm()
        known = [TIMM_PREFIX + n for n in (*timm.list_models(), *timm.list_pretrained())]
    else:
        known = [*OWN_BACKBONES, *torchvision_names()]
    if name not in known:
        hint = suggestion(name, known)
        if name.startswith(_TRANSFORMERS):
            hint = "Transformers come from timm, as in timm/vit_base_patch16_224."
        raise CapsightError(f"model.backbone.name: there is no backbone {name}. {hint}")
