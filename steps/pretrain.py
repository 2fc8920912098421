"""Trains the model, live in MLflow, and writes the bundle and its record."""

import hashlib
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from capsight.bundle import Bundle
from capsight.config.schema import Config
from capsight.data.sampling import ExampleStream
from capsight.data.shards import Shards
from capsight.data.tokenizer import Tokenizer
from capsight.evaluation.building import suited_task, training_checks
from capsight.evaluation.keeper import BestKeeper
from capsight.evaluation.setting import Setting
from capsight.files import folder_digest, write_atomically, write_json
from capsight.models.hardware import choose_hardware
from capsight.steps import report
from capsight.steps.starting import open_start
from capsight.tracking.provenance import provenance_tags
from capsight.tracking.record import TrainingRecord
from capsight.tracking.runs import as_text, live_run
from capsight.tracking.sources import sources
from capsight.tracking.store import open_experiment
from capsight.training.loggers import Progress
from capsight.training.optimizer import Optimizer
from capsight.training.starting import (
    continue_from,
    with_per_pixel_statistics,
    with_published_weights,
)
from capsight.training.trainer import Check, Job, train
from capsight.workspace import checks, layout


def run(config: Config) -> None:
    checks.check_training_and_evaluation(Path.cwd(), config)
    hardware = choose_hardware(config.runtime.device, config.train.precision)
    setting, in_memory = (
        Setting(config.runtime, hardware, layout.CACHE, report),
        config.runtime.cache == "ram",
    )
    images = Shards(layout.PREPARED, "train", in_memory)
    checks.check_objective(config, images.kind)
    tokens = Shards(layout.TOKENS, "train", in_memory) if images.kind == "captions" else None
    bundle = _starting_bundle(config, images)
    for name, task in config.evaluate.items():
        # A fault in a task or its data should show now, not after the training.
        suited_task(f"evaluate.{name}", task, setting, bundle)
    keeper = _keeper(config, images)
    periodic = training_checks(bundle, layout.PREPARED, config.train.checks, setting, keeper)
    stream = ExampleStream(images, tokens, config.images, config.train)
    job = Job.of(bundle, stream, config.train, config.optimizer)
    if every := config.train.checkpoint_every:
        periodic.append(Check(every, partial(_checkpoint, bundle, job.steps)))
    parameters = sum(parameter.numel() for parameter in bundle.network.parameters())
    report(f"Training {parameters:,} parameters on {stream.epoch_size:,} images ({hardware})")

    settings = config.model_dump(mode="json", exclude={"evaluate", "registry", "promotion"})
    settings["train"]["steps"] = job.steps
    facts = {"hardware": str(hardware), "parameter_count": str(parameters)}
    record = TrainingRecord(as_text(settings), provenance_tags(Path.cwd(), config) | facts)
    files = sources(Path.cwd())
    with (
        open_experiment(config.runtime.experiment) as (client, _),
        live_run(client, record) as live,
    ):
        started = time.monotonic()
        loggers = (Progress(job.steps, report), record, live)
        optimizer = train(
            job, config.runtime, hardware, loggers, periodic, partial(_leave_checkpoint, bundle)
        )
        seconds = time.monotonic() - started
        bundle = keeper.load() if keeper else bundle
        state = optimizer.state() if config.train.keep_optimizer else None
        replace(bundle, optimizer_state=state).save(layout.MODEL)
        if keeper and keeper.best:
            record.tags["best_step"] = str(keeper.best["step"])
            client.set_tag(record.run_id, "best_step", record.tags["best_step"])
            report(
                f"Kept step {keeper.best['step']}, with {keeper.metric} {keeper.best['value']:.4g}"
            )
        record.save(layout.TRAINING)
        for name, text in files.items():
            write_atomically(layout.SOURCES / name, text.encode())

    steps = job.steps - int(record.curves["train"][0]["step"]) + 1
    summary = {
        "train_loss": record.curves["train"][-1]["loss"],
        "val_loss": record.curves["val"][-1]["loss"],
        "seconds": round(seconds, 1),
        "images_per_second": round(steps * config.train.batch_size / seconds, 1),
    }
    best = {"best_step": keeper.best["step"]} if keeper and keeper.best else {}
    write_json(layout.PRETRAIN_METRICS, summary | best)
    shutil.rmtree(layout.BEST, ignore_errors=True)


def _checkpoint(bundle: Bundle, last_step: int, step: int) -> dict[str, float]:
    if step < last_step:
        replace(bundle, optimizer_state=None).save(layout.CHECKPOINTS / str(step))
    return {}


def _leave_checkpoint(bundle: Bundle, optimizer: Optimizer) -> None:
    """Beside any earlier ones, since this run may have started from one of them."""
    step = optimizer.updates_done
    folder = layout.INTERRUPTED / f"{time.strftime('%Y%m%d-%H%M%S')}-step-{step}"
    replace(bundle, optimizer_state=optimizer.state()).save(folder)
    report(f"Stopped after step {step}. Its weights and optimiser state are in {folder}.")


def _starting_bundle(config: Config, images: Shards) -> Bundle:
    tokenizer = Tokenizer.load(layout.VOCABULARY) if images.kind == "captions" else None
    bundle = Bundle.untrained(config, tokenizer, images.classes)
    if config.start_from:
        return continue_from(open_start(config.start_from), bundle, config.start_from)
    if config.model.backbone.pretrained:
        return with_published_weights(bundle)
    if config.images.statistics == "per_pixel":
        return with_per_pixel_statistics(bundle, images)
    return bundle


def _keeper(config: Config, images: Shards) -> BestKeeper | None:
    if config.train.checks.keep_best is None:
        return None
    settings = config.model_dump_json(exclude={"evaluate", "registry", "promotion", "runtime"})
    run = f"{settings} {images.stamp()} {folder_digest(layout.VOCABULARY)}"
    return BestKeeper(
        layout.BEST, config.train.checks.keep_best, hashlib.sha256(run.encode()).hexdigest()
    )
