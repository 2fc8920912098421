"""Whether the published weights that a run starts from are on this machine."""

from pathlib import Path
from typing import NamedTuple

import torch

from capsight.config.schema import Config
from capsight.config.sections.data import SIMILARITY_MODEL, SIMILARITY_REVISION
from capsight.config.sections.towers import BackboneConfig, backbone_family
from capsight.errors import CapsightError
from capsight.models.backbones.torchvision_models import published_weights
from capsight.models.published.sources import BACKBONE, WeightsSource
from capsight.models.towers import published_sources


class Weights(NamedTuple):
    name: str
    is_at_hand: bool = False
    download_bytes: int = 0
    error: str = ""


def needed_weights(config: Config, root: Path) -> list[Weights]:
    """No weights are downloaded to find this out."""
    sources = published_sources(config.model, root, with_text=not config.start_from)
    if config.finds_similar and config.model.backbone.name != SIMILARITY_MODEL:
        tower = BackboneConfig(name=SIMILARITY_MODEL, revision=SIMILARITY_REVISION, pretrained=True)
        sources = [*sources, WeightsSource(BACKBONE, tower)]
    return [found for found in map(_found, sources) if found]


def _found(source: WeightsSource) -> Weights | None:
    name = source.tower.source
    try:
        if source.folder:
            source.pins()
        if source.folder or source.repository:
            is_at_hand = source.is_at_hand()
            return Weights(name, is_at_hand, 0 if is_at_hand else source.download_bytes())
    except CapsightError as error:
        return Weights(name, error=str(error))
    if backbone_family(source.tower.name) != "torchvision":
        return None  # A plug-in fetches its own.
    published = published_weights(source.tower.name)
    is_at_hand = Path(torch.hub.get_dir(), "checkpoints", published.url.rpartition("/")[2]).exists()
    return Weights(
        name, is_at_hand, 0 if is_at_hand else round(published.meta.get("_file_size", 0) * 2**20)
    )
