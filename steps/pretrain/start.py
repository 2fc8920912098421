"""The bundle that an attempt begins with: the starting weights, or a checkpoint's."""

from itertools import chain, islice
from pathlib import Path

from capsight.config.schema import Config, TrainConfig
from capsight.data.sampler import ExampleStream
from capsight.data.shards import Shards
from capsight.data.text.tokenizer import Tokenizer
from capsight.inference.bundle import Bundle
from capsight.inference.bundle_header import read_header
from capsight.inference.texts import cut_texts
from capsight.models.hardware import Hardware
from capsight.models.objective import TrainingLabels
from capsight.models.towers import published_sources
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.pinned import open_start
from capsight.pipeline.run_state import FORMAT_VERSION, RunState
from capsight.training.distributed.world import (
    World,
    all_gather,
    from_first_rank,
    ranks_on_this_host,
    wait_for_all,
)
from capsight.training.initial_weights import (
    differs_from_its_processor,
    starting_bundle,
    with_per_pixel_statistics,
)
from capsight.training.loading.frozen_features import Frozen
from capsight.training.micro_batch_trial import largest_micro_batch
from capsight.utils.files import link_or_copy, read_if_sound, write_json
from capsight.utils.terminal import Report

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
    tokenizer = Tokenizer.load(paths.vocabulary) if config.model.needs_vocabulary else None
    earlier = open_start(paths, config.start_from) if config.start_from else None
    bundle = starting_bundle(config, tokenizer, images.classes, earlier, paths.root)
    bundle = bundle.with_pixel_range(images.pixel_range)
    if not config.start_from or config.start_from.backbone_only:
        labels = TrainingLabels(
            images.classes, chain.from_iterable(images.column_by_shard("labels"))
        )
        bundle.network.objective.start_heads(bundle.network, labels, paths.root)
    if config.images.statistics == "per_pixel" and not bundle.is_adapted:
        return with_per_pixel_statistics(bundle, images)
    return bundle


def warn_of_mistakes(
    bundle: Bundle, config: Config, paths: WorkspacePaths, world: World, report: Report
) -> None:
    images, hosts = Shards(paths.prepared, "train"), world.world_size // ranks_on_this_host()
    if config.runtime.streaming.url and config.train.streaming.lanes % hosts:
        report(
            f"warning: {hosts} hosts cannot share out the lanes, so some fetch the same shards. "
            f"For a new run, set train.streaming.lanes to a multiple of {hosts}."
        )
    if config.data.shrink_to and config.data.shrink_to < config.images.resolution:
        report(
            f"warning: data.shrink_to stores the images at {config.data.shrink_to} pixels, below "
            f"images.resolution ({config.images.resolution}). Raise it, or set it to null."
        )
    if differs_from_its_processor(bundle, paths.root):
        report(
            f"warning: the image processor of {config.model.backbone.name} does more than resize, "
            "crop and normalise, so its features here will differ from its publisher's."
        )
    captions = list(islice(images.captions(), _CAPTIONS_MEASURED))
    if captions and (warning := cut_texts(bundle, captions, "training captions")):
        remedy = " Raise tokenize.max_length to keep it." if bundle.tokenizer else ""
        report(f"warning: {warning}{remedy}")
    for name, task in config.evaluate.items() if config.train.interpolation else ():
        if task.general_knowledge and name not in config.train.checks.tasks:
            report(
                f"warning: evaluate.{name} is general knowledge, which `promote` will check. For "
                "the interpolation to check it too, copy it to train.checks.tasks."
            )


def with_micro_batch(
    bundle: Bundle,
    stream: ExampleStream,
    frozen: Frozen,
    config: Config,
    hardware: Hardware,
    state: RunState,
    world: World,
    report: Report,
) -> TrainConfig:
    """A CPU gets no trial: there, running out of memory kills the process."""
    if config.train.micro_batch_size != "auto" or hardware.device.type != "cuda":
        return config.train
    stored = read_if_sound(state.micro_batch, FORMAT_VERSION, "images")
    if not (size := from_first_rank(stored and stored["images"], world)):
        fitting = largest_micro_batch(bundle, stream, frozen, config, hardware, world.world_size)
        wait_for_all(world)
        size = min(all_gather(fitting, world))
        if world.rank == 0:
            write_json(state.micro_batch, {"format_version": FORMAT_VERSION, "images": size})
    report(f"Micro-batches of {size} images, as found by trial and kept in {state.micro_batch}")
    return config.train.model_copy(update={"micro_batch_size": size})


def keep_whole(
    paths: WorkspacePaths, config: Config, checkpoint: Path, folder: Path, report: Report
) -> None:
    """A checkpoint as a bundle that opens by itself."""
    if read_header(checkpoint).is_partial:
        starting_weights(paths, config, checkpoint, report).restored(checkpoint).save(folder)
    else:
        link_or_copy(checkpoint, folder)
