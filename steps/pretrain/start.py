"""The bundle that an attempt begins with: the starting weights, or a checkpoint's."""

from itertools import islice
from pathlib import Path

from capsight.config.schema import Config
from capsight.data.shards import Shards
from capsight.data.text.tokenizer import load_tokenizer
from capsight.inference.bundle import Bundle
from capsight.inference.bundle_header import read_header
from capsight.inference.joint_space import cut_texts
from capsight.models.published.towers import published_sources
from capsight.training.initial_weights import (
    differs_from_its_processor,
    starting_bundle,
    with_per_pixel_statistics,
)
from capsight.utils.files import link_or_copy
from capsight.utils.terminal import Report
from capsight.workspace.paths import WorkspacePaths
from capsight.workspace.pinned import open_start

_CAPTIONS_MEASURED = 100_000


def starting_weights(
    paths: WorkspacePaths, config: Config, checkpoint: Path | None, report: Report
) -> Bundle:
    if checkpoint:
        # It has the revisions that the first attempt found, whatever is newest now.
        config = config.model_copy(update={"model": read_header(checkpoint).architecture.model})
    for source in published_sources(config.model, paths.root, with_text=not config.start_from):
        if source.repository and not source.folder and not source.is_at_hand():
            report(f"Downloading {source.tower.source}")
    images = Shards(paths.prepared, "train")
    tokenizer = load_tokenizer(paths.vocabulary) if images.kind == "captions" else None
    earlier = open_start(paths, config.start_from) if config.start_from else None
    bundle = starting_bundle(config, tokenizer, images.classes, earlier, paths.root)
    bundle = bundle.with_pixel_range(images.pixel_range)
    if config.images.statistics == "per_pixel" and not bundle.is_adapted:
        return with_per_pixel_statistics(bundle, images)
    return bundle


def warn_of_mistakes(
    bundle: Bundle, config: Config, images: Shards, base: Path, report: Report
) -> None:
    if differs_from_its_processor(bundle, base):
        report(
            f"warning: the image processor of {config.model.backbone.name} does more than resize, "
            "crop and normalise, so its features here will differ from its publisher's."
        )
    if bundle.tokenizer and (bundle.is_adapted or bundle.network.embeds_text):
        captions = list(islice(images.captions(), _CAPTIONS_MEASURED))
        if warning := cut_texts(bundle, captions, "training captions"):
            remedy = "" if bundle.network.towers.text else " Raise tokenize.max_length to keep it."
            report(f"warning: {warning}{remedy}")
    for name, task in config.evaluate.items() if config.train.interpolation else ():
        if task.general_knowledge and name not in config.train.checks.tasks:
            report(
                f"warning: evaluate.{name} is general knowledge, which `promote` will check. For "
                "the interpolation to heed it too, copy it to train.checks.tasks."
            )


def keep_whole(
    paths: WorkspacePaths, config: Config, checkpoint: Path, folder: Path, report: Report
) -> None:
    """A checkpoint as a bundle that opens by itself."""
    if read_header(checkpoint).is_partial:
        starting_weights(paths, config, checkpoint, report).restored(checkpoint).save(folder)
    else:
        link_or_copy(checkpoint, folder)
