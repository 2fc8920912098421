"""One rank's part of the stage `pretrain`. Only the first writes, and only to the run's state."""

import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from capsight.config.schema import Config
from capsight.data.sampler import ExampleStream
from capsight.data.streaming.shards import Catalog
from capsight.errors import CapsightError
from capsight.evaluation.best_checkpoint import BestCheckpoint
from capsight.evaluation.context import Part
from capsight.evaluation.cutoff import text_cutoff
from capsight.evaluation.factory import check_tasks, suited_task, training_callbacks
from capsight.evaluation.features import labelled_features
from capsight.evaluation.interpolation import inherited_weights, interpolate
from capsight.inference.bundle import Bundle
from capsight.inference.bundle_header import read_header
from capsight.models.hardware import choose_hardware
from capsight.pipeline.contexts import workspace_context
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.run_state import RunState
from capsight.pipeline.streaming import remote_checkpoints, training_shards
from capsight.pipeline.sweeps.pruning import Pruner, Pruning
from capsight.steps.pretrain.start import starting_weights, warn_of_mistakes, with_micro_batch
from capsight.tracking.event_log import EventLog
from capsight.tracking.record import WEIGHTS_TAG, as_text
from capsight.training.checkpoint_manager import CheckpointManager, Limits
from capsight.training.checkpoints import CheckpointWriter, TrainerState, newest_sound
from capsight.training.distributed.world import (
    SINGLE_PROCESS,
    World,
    current_world,
    from_first_rank,
    wait_for_all,
)
from capsight.training.faults import DivergedError
from capsight.training.loading.frozen_features import Frozen, frozen_features
from capsight.training.loggers import Logger, ProgressLogger
from capsight.training.remote_checkpoints import RemoteCheckpoints
from capsight.training.trainer import Callback, Job, train
from capsight.utils.files import flush_to_disk, write_atomically, write_json
from capsight.utils.terminal import Report


@dataclass(frozen=True)
class TrainingRun:
    paths: WorkspacePaths
    config: Config
    state: RunState
    tags: dict[str, str]
    labels: dict[str, str]
    """Tags that name the run or place it in a sweep. They stay out of its record."""
    limits: Limits
    pruning: dict[str, Any] | None = None
    """How a search judges this trial, by `Pruning`'s fields."""
    catalog: Catalog | None = None
    """The catalog of the data, if it is streamed from a URL."""


def pretrain(run: TrainingRun, report: Report) -> None:
    paths, config, state, world = run.paths, run.config, run.state, current_world()
    is_first, runtime = world.rank == 0, config.runtime
    if not (state.folder.is_dir() or (run.catalog and runtime.resume.url)):
        raise CapsightError(
            f"Rank {world.rank} cannot see {state.folder}. Mount the workspace on every host, or "
            "set runtime.streaming.url and runtime.resume.url."
        )
    report = report if is_first else lambda _: None
    hardware = choose_hardware(runtime.device, config.train.precision)
    context = workspace_context(paths, config, report, hardware)
    images, tokens = training_shards(paths, runtime, run.catalog, config.model.needs_vocabulary)
    uploaded = remote_checkpoints(paths, runtime, state)
    checkpoint = _last_checkpoint(state, uploaded, world, report)
    bundle, inherited = _opened(run, checkpoint, report)
    if is_first:
        warn_of_mistakes(bundle, config, paths, world, report)
    for name, task in config.evaluate.items() if is_first else ():
        # A fault in a task or its data should show now, not after the training.
        suited_task(f"evaluate.{name}", task, context, bundle)
    keep_best = config.train.checks.keep_best
    best_checkpoint = BestCheckpoint(state.best, keep_best) if keep_best else None
    stream = ExampleStream(images, tokens, config.images, config.train)
    checks = config.train.checks.in_steps(stream.epoch_size / config.train.batch_size)
    periodic = training_callbacks(bundle, paths.prepared, checks, context, best_checkpoint)
    frozen = Frozen()
    if not run.catalog:  # The cache is filled from all the shards, which no host has.
        frozen = frozen_features(bundle, stream, context.features, runtime, hardware.device, world)
    wait_for_all(world)  # They have packed or fetched data, which can take hours.
    settings = with_micro_batch(bundle, stream, frozen, config, hardware, state, world, report)
    job = Job.of(bundle, stream, settings, config.optimizer, world, frozen)
    if every := config.train.checkpoint_every:
        folder = state.versions if is_first else None
        periodic.append(Callback(every, partial(_keep_version, bundle, folder, job.steps)))
    resumed = TrainerState.load(checkpoint) if checkpoint else None

    if not is_first:
        manager = CheckpointManager(runtime.resume, world, None, resumed)
        optimizer = train(job, runtime, hardware, (), periodic, manager)
        if config.train.keep_optimizer:
            optimizer.state()
        return
    event_log = EventLog(state.event_log)
    where = f"{world.world_size} ranks of {hardware}" if world.world_size > 1 else str(hardware)
    _begin(run, event_log, bundle, job, where, resumed, report)
    if precisions := {r.name: str(r) for r in context.features.runners.values()}:
        report("\n".join(f"The {tower} ran in {found}" for tower, found in precisions.items()))
        event_log.add(tags={f"precision.{k.replace(' ', '_')}": v for k, v in precisions.items()})
    upload = uploaded.upload if uploaded else None
    writer = CheckpointWriter(state.checkpoints, bundle, runtime.resume, upload)
    manager = CheckpointManager(runtime.resume, world, writer, resumed, run.limits, event_log.flush)
    watched = keep_best.metric if keep_best else ""
    loggers: list[Logger] = [event_log, ProgressLogger(job.steps, report, watched)]
    if run.pruning:
        loggers.append(Pruner(Pruning(**run.pruning), event_log, job.steps))
    try:
        optimizer = train(job, runtime, hardware, loggers, periodic, manager)
    except DivergedError as error:
        listing = state.folder / "diverged.txt"
        write_atomically(listing, "".join(f"{name}\n" for name in error.samples).encode())
        raise CapsightError(f"{error}\nThe batch's images are listed in {listing}.") from error
    kept = optimizer.state() if config.train.keep_optimizer else None
    if optimizer.updates_done < job.steps:
        report(
            f"Stopped at step {optimizer.updates_done}: {checks.patience} checks found no new best."
        )
    summary = _summary(event_log, job, optimizer.updates_done, manager.seconds)
    if best_checkpoint:
        bundle, best = best_checkpoint.load(bundle), best_checkpoint.best or {}
        summary["best_step"] = best["step"]
        report(f"Kept step {best['step']}, with {best_checkpoint.metric} {best['value']:.4g}")
    alone = replace(context, world=SINGLE_PROCESS) if world.world_size > 1 else context
    if inherited:
        tasks = check_tasks(bundle, paths.prepared, checks, alone)
        summary["interpolation"] = share = interpolate(
            bundle, inherited, tasks, config.train, report
        )
        report(f"Kept the weights at {share:.0%} of the way.")
    bundle.family.calibrate(
        lambda: labelled_features(bundle, Part.of(paths.prepared, ["val"]), alone)
    )
    cutoff = text_cutoff(bundle, paths.prepared, alone)
    _finish(state, event_log, replace(bundle, optimizer_state=kept, text_cutoff=cutoff), summary)


def _last_checkpoint(
    state: RunState, uploaded: RemoteCheckpoints | None, world: World, report: Report
) -> Path | None:
    """The first rank chooses it."""
    newest = None
    if world.rank == 0:
        newest = uploaded.newest(report) if uploaded else newest_sound(state.checkpoints, report)
    if not (name := from_first_rank(newest and newest.name, world)):
        return None
    return uploaded.fetched(name) if uploaded and world.rank else state.checkpoints / name


def _opened(
    run: TrainingRun, checkpoint: Path | None, report: Report
) -> tuple[Bundle, dict[str, Tensor]]:
    """The bundle to train, and the starting weights that it may be interpolated towards."""
    interpolates = bool(run.config.train.interpolation)
    if checkpoint and not (interpolates or read_header(checkpoint).is_partial):
        return Bundle.load(checkpoint), {}
    bundle = starting_weights(run.paths, run.config, checkpoint, report)
    inherited = inherited_weights(bundle) if interpolates else {}
    return bundle.restored(checkpoint) if checkpoint else bundle, inherited


def _keep_version(bundle: Bundle, folder: Path | None, last: int, step: int) -> dict[str, float]:
    if folder and step < last:
        replace(bundle, optimizer_state=None).save(folder / str(step))
        flush_to_disk(*(folder / str(step)).rglob("*"))
    return {}


def _begin(
    run: TrainingRun,
    event_log: EventLog,
    bundle: Bundle,
    job: Job,
    where: str,
    resumed: TrainerState | None,
    report: Report,
) -> None:
    config, earlier = run.config, event_log.record()
    count = sum(parameter.numel() for parameter in job.network.parameters())
    trained = sum(
        parameter.numel() for parameter in job.network.parameters() if parameter.requires_grad
    )
    share = f"{trained:,} of " * (trained < count)
    report(f"Training {share}{count:,} parameters on {job.source.epoch_size:,} images ({where})")
    tags = run.tags | {"hardware": where, "parameter_count": str(count)}
    tags |= {WEIGHTS_TAG + part: source for part, source in bundle.origins.items()}
    pinned = config.model_copy(update={"model": bundle.network.architecture.model})
    settings = pinned.model_dump(mode="json", exclude={"evaluate", "registry", "promotion"})
    settings["train"] |= {"steps": job.steps, "micro_batch_size": job.train.images_per_pass}
    if resumed:
        report(f"Resuming from step {resumed.step}, in {run.state.folder}")
        before = earlier.tags.get("hardware", where)
        commit = earlier.tags.get("mlflow.source.git.commit", "none")
        tags[f"until_step.{resumed.step}"] = f"{before}; commit {commit}"
        if before != where:
            report(f"It was on {before}, so its weights will differ from an unbroken run's.")
    event_log.add(
        status="RUNNING",
        experiment=config.runtime.experiment,
        tags=tags,
        labels=run.labels,
        # MLflow's cannot change, so those of `runtime` are the first attempt's.
        **({} if earlier.parameters else {"parameters": as_text(settings)}),
    )


def _summary(event_log: EventLog, job: Job, last_step: int, seconds: float) -> dict[str, float]:
    curves = event_log.record().curves
    steps = last_step - int(curves["train"][0]["step"]) + 1
    return {
        "train_loss": curves["train"][-1]["loss"],
        "val_loss": curves["val"][-1]["loss"],
        "seconds": round(seconds, 1),
        "images_per_second": round(steps * job.train.batch_size / seconds, 1),
    }


def _finish(
    state: RunState, event_log: EventLog, bundle: Bundle, summary: dict[str, float]
) -> None:
    # Not over an earlier one's files, which may be linked into DVC's cache.
    shutil.rmtree(state.model, ignore_errors=True)
    bundle.save(state.model)
    if chosen := {
        key: str(summary[key]) for key in ("best_step", "interpolation") if key in summary
    }:
        event_log.add(tags=chosen)
    event_log.flush()
    flush_to_disk(*state.model.rglob("*"))
    write_json(state.summary, summary)
    flush_to_disk(state.summary, state.folder)
