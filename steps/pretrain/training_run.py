"""One rank's part of the stage `pretrain`. Only the first writes, and only to the run's state."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from capsight.config.schema import Config
from capsight.data.sampler import ExampleStream
from capsight.data.shards import Shards
from capsight.data.text.tokenizer import load_tokenizer
from capsight.errors import CapsightError
from capsight.evaluation.best_checkpoint import BestCheckpoint
from capsight.evaluation.context import EvalContext
from capsight.evaluation.factory import suited_task, training_callbacks
from capsight.inference.bundle import Bundle
from capsight.models.hardware import choose_hardware
from capsight.tracking.event_log import EventLog
from capsight.tracking.record import as_text
from capsight.training.checkpoint_manager import CheckpointManager, Limits
from capsight.training.checkpoints import CheckpointWriter, TrainerState, newest_sound
from capsight.training.distributed.world import all_gather, current_world
from capsight.training.faults import DivergedError
from capsight.training.initial_weights import (
    continue_from,
    with_per_pixel_statistics,
    with_published_weights,
)
from capsight.training.loggers import ProgressLogger
from capsight.training.trainer import Callback, Job, train
from capsight.utils.files import flush_to_disk, write_atomically, write_json
from capsight.utils.terminal import Report
from capsight.workspace.paths import WorkspacePaths
from capsight.workspace.pinned import open_start
from capsight.workspace.run_state import RunState


@dataclass(frozen=True)
class TrainingRun:
    paths: WorkspacePaths
    config: Config
    state: RunState
    tags: dict[str, str]
    labels: dict[str, str]
    """Tags that name the run or place it in a sweep. They stay out of its record."""
    limits: Limits


def pretrain(run: TrainingRun, report: Report) -> None:
    paths, config, state, world = run.paths, run.config, run.state, current_world()
    is_first, runtime = world.rank == 0, config.runtime
    if not state.folder.is_dir():
        raise CapsightError(
            f"Rank {world.rank} cannot see {state.folder}. Mount the workspace on every host, "
            "at the same path."
        )
    report = report if is_first else lambda _: None
    hardware = choose_hardware(runtime.device, config.train.precision)
    context = EvalContext(runtime, hardware, paths.cache, report, paths.root)
    images = Shards(paths.prepared, "train", runtime.cache == "ram")
    has_text = images.kind == "captions"
    tokens = Shards(paths.tokens, "train", runtime.cache == "ram") if has_text else None

    newest = newest_sound(state.checkpoints, report) if is_first else None
    checkpoint = all_gather(newest, world)[0]
    bundle = Bundle.load(checkpoint) if checkpoint else _starting_bundle(paths, config, images)
    for name, task in config.evaluate.items() if is_first else ():
        # A fault in a task or its data should show now, not after the training.
        suited_task(f"evaluate.{name}", task, context, bundle)
    keep_best = config.train.checks.keep_best
    best_checkpoint = BestCheckpoint(state.best, keep_best) if keep_best else None
    periodic = training_callbacks(
        bundle, paths.prepared, config.train.checks, context, best_checkpoint
    )
    stream = ExampleStream(images, tokens, config.images, config.train)
    job = Job.of(bundle, stream, config.train, config.optimizer, world)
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
    _begin(run, event_log, job, where, resumed, report)
    writer = CheckpointWriter(state.checkpoints, bundle, runtime.resume)
    manager = CheckpointManager(runtime.resume, world, writer, resumed, run.limits, event_log.flush)
    try:
        optimizer = train(
            job,
            runtime,
            hardware,
            (event_log, ProgressLogger(job.steps, report)),
            periodic,
            manager,
        )
    except DivergedError as error:
        listing = state.folder / "diverged.txt"
        write_atomically(listing, "".join(f"{name}\n" for name in error.samples).encode())
        raise CapsightError(f"{error}\nThe batch's images are listed in {listing}.") from error
    kept = optimizer.state() if config.train.keep_optimizer else None
    _finish(state, event_log, bundle, kept, best_checkpoint, job, manager.seconds, report)


def _starting_bundle(paths: WorkspacePaths, config: Config, images: Shards) -> Bundle:
    tokenizer = load_tokenizer(paths.vocabulary) if images.kind == "captions" else None
    bundle = Bundle.untrained(config, tokenizer, images.classes)
    if config.start_from:
        return continue_from(open_start(paths, config.start_from), bundle, config.start_from)
    if config.model.backbone.pretrained:
        return with_published_weights(bundle)
    if config.images.statistics == "per_pixel":
        return with_per_pixel_statistics(bundle, images)
    return bundle


def _keep_version(bundle: Bundle, folder: Path | None, last: int, step: int) -> dict[str, float]:
    if folder and step < last:
        replace(bundle, optimizer_state=None).save(folder / str(step))
        flush_to_disk(*(folder / str(step)).iterdir())
    return {}


def _begin(
    run: TrainingRun,
    event_log: EventLog,
    job: Job,
    where: str,
    resumed: TrainerState | None,
    report: Report,
) -> None:
    config, earlier = run.config, event_log.record()
    count = sum(parameter.numel() for parameter in job.network.parameters())
    report(f"Training {count:,} parameters on {job.source.epoch_size:,} images ({where})")
    tags = run.tags | {"hardware": where, "parameter_count": str(count)}
    settings = config.model_dump(mode="json", exclude={"evaluate", "registry", "promotion"})
    settings["train"]["steps"] = job.steps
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


def _finish(
    state: RunState,
    event_log: EventLog,
    bundle: Bundle,
    optimizer_state: dict[str, Tensor] | None,
    best_checkpoint: BestCheckpoint | None,
    job: Job,
    seconds: float,
    report: Report,
) -> None:
    bundle = best_checkpoint.load() if best_checkpoint else bundle
    replace(bundle, optimizer_state=optimizer_state).save(state.model)
    curves = event_log.record().curves
    steps = job.steps - int(curves["train"][0]["step"]) + 1
    summary = {
        "train_loss": curves["train"][-1]["loss"],
        "val_loss": curves["val"][-1]["loss"],
        "seconds": round(seconds, 1),
        "images_per_second": round(steps * job.train.batch_size / seconds, 1),
    }
    if best_checkpoint and (best := best_checkpoint.best):
        summary["best_step"] = best["step"]
        event_log.add(tags={"best_step": str(best["step"])})
        report(f"Kept step {best['step']}, with {best_checkpoint.metric} {best['value']:.4g}")
    event_log.flush()
    flush_to_disk(*state.model.iterdir())
    write_json(state.summary, summary)
    flush_to_disk(state.summary, state.folder)
