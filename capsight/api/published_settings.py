"""What making a workspace learns of published weights, and when it recommends them."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from capsight.api.source_settings import as_parameter
from capsight.config.loading import resolve
from capsight.config.schema import Config
from capsight.config.sections.towers import backbone_family
from capsight.data.samples import Sample, Source
from capsight.errors import CapsightError
from capsight.utils.files import absolute
from capsight.utils.terminal import Report

_ENOUGH_FROM_SCRATCH = 100_000
"""With fewer training images, a model from scratch is worse than a free download."""
_SECONDS_OF_COUNTING = 20


def with_pinned_weights(config: Config, root: Path, is_sized: bool, report: Report) -> Config:
    """Pins each tower's revision or digest, and unless `is_sized`, the backbone's resolution."""
    if not config.model.backbone.pretrained and not config.model.contrastive.text_tower.is_named:
        return config
    # Only here, since they import torch.
    from capsight.models.backbones.catalog import backbone_class, check_backbone
    from capsight.models.backbones.hugging_face import HuggingFaceBackbone
    from capsight.models.published.sources import BACKBONE
    from capsight.models.towers import published_sources

    for given in published_sources(config.model, Path(), with_text=not config.start_from):
        config = resolve(
            config, _placed(given.key, given.tower.name, given.folder, root), source="--set"
        )
    check_backbone(config.model.backbone)
    for source in published_sources(config.model, root, with_text=not config.start_from):
        changes: dict[str, Any] = {}
        try:
            changes = {f"{source.key}.{key}": pin for key, pin in source.pins().items()}
            if source.key == BACKBONE and not is_sized:
                name, is_hosted = source.tower.name, backbone_family(source.tower.name) == "hf"
                size = (
                    HuggingFaceBackbone.of(source).described(source)[0].size
                    if is_hosted
                    else backbone_class(name).published_size(name)
                )
                changes |= {"images.resolution": size} if size else {}
        except CapsightError as error:
            if source.folder:
                raise
            report(f"warning: {error}")
        config = resolve(config, changes, source="--set")
    return config


def _placed(key: str, name: str, folder: Path | None, root: Path) -> Mapping[str, Any]:
    """A folder that was given from here, perhaps as the name, as the workspace will find it."""
    from capsight.inference.convert.weight_shapes import name_in_hub_folder

    if (
        not folder
        and backbone_family(name) in ("hf", "torchvision")
        and Path(name, "config.json").is_file()
    ):
        folder = Path(name)
    if not folder:
        return {}
    folder = absolute(str(folder))
    if absolute(name) == folder:
        name = name_in_hub_folder(folder / "config.json") or f"hf/{folder.name}"
    return {f"{key}.name": name, f"{key}.folder": as_parameter(folder, root)}


def recommended_preset(source: Source) -> tuple[str, str]:
    """The preset for captioned images, by their number, and the reason for its user."""
    count, deadline, is_all = 0, time.monotonic() + _SECONDS_OF_COUNTING, False
    with suppress(CapsightError):  # A fault far into the data is for `prepare` to tell.
        for record in source.records():
            count += isinstance(record, Sample) and record.split == "train"
            if count >= _ENOUGH_FROM_SCRATCH or time.monotonic() > deadline:
                break
        else:
            is_all = True
    size = f"{count:,} training images" if is_all else f"at least {count:,} training images"
    if count >= _ENOUGH_FROM_SCRATCH:
        return "small", (
            f"With {size}, it uses the preset small, and trains a small model from scratch. On a "
            "GPU, --preset coco trains a full-size one."
        )
    return "search", (
        f"With {size}, it uses the preset search, which downloads SigLIP 2 and adapts it: from "
        f"scratch, fewer than about {_ENOUGH_FROM_SCRATCH:,} give a worse model. The others are "
        "--preset search_small (faster), caption (writes captions), adapt (a backbone) and small "
        "(from scratch, with no download)."
    )
