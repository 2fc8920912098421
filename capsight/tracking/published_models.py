"""`hf:OWNER/NAME`: a published model as a bundle, made once and kept in the user's cache."""

from contextlib import suppress
from pathlib import Path

from capsight.config.sections.towers import BackboneConfig, TowerConfig
from capsight.errors import CapsightError, printable
from capsight.inference.bundle import Bundle
from capsight.inference.bundle_header import FORMAT_VERSION
from capsight.models.published.sources import WeightsSource
from capsight.tracking.address import PUBLISHED
from capsight.utils.files import facts_digest, keep_newest, replacing, user_cache
from capsight.utils.locks import locked
from capsight.utils.terminal import report

_KEPT = 4


def published_bundle(address: str) -> tuple[str, Path]:
    """The address with its revision, and the bundle's folder."""
    source = _source(address)
    tower = source.tower.model_copy(update=source.pins())
    key = (FORMAT_VERSION, tower.name, tower.revision, tower.sha256)
    folder = user_cache() / "published" / facts_digest(key)
    with locked(folder.with_name(".lock")):
        if not folder.is_dir():
            from capsight.training.as_published import bundle_as_published

            report(f"Fetching {tower.source}, once for this machine")
            with replacing(folder, ".draft") as draft:
                bundle_as_published(source._replace(tower=tower)).save(draft)
        with suppress(OSError):
            folder.touch()
        keep_newest(folder.parent, _KEPT)
    return _address(tower), folder


def starting_address(bundle: Bundle) -> str | None:
    """The model that this one was adapted from, if it has an address."""
    if bundle.start_from:
        return bundle.start_from.path
    backbone = bundle.network.architecture.model.backbone
    return _address(backbone) if backbone.pretrained and bundle.network.towers.image else None


def _address(tower: TowerConfig) -> str:
    name = tower.name.removeprefix("hf/")
    return PUBLISHED + (tower.folder or "@".join(filter(None, [name, tower.revision])))


def _source(address: str) -> WeightsSource:
    place = address.removeprefix(PUBLISHED)
    if (folder := Path(place).expanduser().absolute()).joinpath("config.json").is_file():
        tower = BackboneConfig(name=f"hf/{folder.name}", folder=str(folder), pretrained=True)
        return WeightsSource(address, tower)
    name, _, revision = place.partition("@")
    if name.count("/") != 1 or not all(name.split("/")) or name.startswith((".", "~")):
        raise CapsightError(
            f"{printable(address)}: expected hf:OWNER/NAME, hf:OWNER/NAME@REVISION, or hf: and a "
            "folder with a config.json."
        )
    tower = BackboneConfig(name=name, revision=revision or None, pretrained=True)
    return WeightsSource(address, tower)
