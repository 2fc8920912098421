"""One rank's part of the stage `pretrain`. Only the first writes, and only to the run's state."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from capsight.bundle import Bundle
from capsight.config.schema import Config
from capsight.data.sampling import ExampleStream
from capsight.data.shards import Shards
from capsight.data.tokenizer import Tokenizer
from capsight.errors import CapsightError
from capsight.evaluation.building import suited_task, training_checks
from capsight.evaluation.keeper import BestKeeper
from capsight.evaluation.setting import Setting
from capsight.files import flush_to_disk, write_atomically, write_json
from capsight.models.hardware import choose_hardware
from capsight.steps.starting import open_start
from capsight.terminal import Report
from capsight.tracking.record import as_text
from capsight.tracking.spool import Spool
from capsight.training.checkpoints import CheckpointWriter, Reached, newest_sound
from capsight.training.faults import DivergedError
from capsight.training.loggers import Progress
from capsight.training.ranks import current_rank, from_all_ranks
from capsight.training.safeguard import Limits, Safeguard
from capsight.training.starting import (
    continue_from,
    with_per_pixel_statistics,
    with_published_weights,
)
from capsight.training.trainer import Check, Job, train
from capsight.workspace import layout
from capsight.workspace.run_state import RunState


@dataclass(frozen=True)
class Assignment:
    config: Config
    state: RunState
    tags: dict[str, str]
    labels: dict[str, str]
    """Tags that name the run or place it in a sweep. They stay out of its record."""
    limits: Limits


def pretrain(assignment: Assignment, report: Report) -> None:
    config, state, rank = assignment.config, assignment.state, current_rank()
    is_first, runtime = rank.number == 0, config.runtime
    if not state.folder.is_dir():
        raise CapsightError(
            f"Rank {rank.number} cannot see {state.folder}. Mount the workspace on every host, "
            "at the same path."
        )
    report = report if is_first else lambda _: None
    hardware = choose_hardware(runtime.device, config.train.precision)
    setting = Setting(runtime, hardware, layout.CACHE, report)
    images = Shards(layout.PREPARED, "train", runtime.cache == "ram")
    has_text = images.kind == "captions"
    tokens = Shards(layout.TOKENS, "train", runtime.cache == "ram") if has_text else None

    newest = newest_sound(state.checkpoints, report) if is_first else None
    checkpoint = from_all_ranks(newest, rank)[0]
    bundle = Bundle.load(checkpoint) if checkpoint else _starting_bundle(config, images)
    for name, task in config.evaluate.items() if is_first else ():
        # A fault in a task or its data should show now, not after the training.
        suited_task(f"evaluate.{name}", task, setting, bundle)
    keep_best = config.train.checks.keep_best
    keeper = BestKeeper(state.best, keep_best) if keep_best else None
    periodic = training_checks(bundle, layout.PREPARED, config.train.checks, setting, keeper)
    stream = ExampleStream(images, tokens, config.images, config.train)
    job = Job.of(bundle, stream, config.train, config.optimizer, rank)
    if every := config.train.checkpoint_every:
        folder = state.versions if is_first else None
        periodic.append(Check(every, partial(_keep_version, bundle, folder, job.steps)))
    resumed = Reached.load(checkpoint) if checkpoint else None

    if not is_first:
        guard = Safeguard(runtime.resume, rank, None, resumed)
        optimizer = train(job, runtime, hardware, (), periodic, guard)
        if config.train.keep_optimizer:
            optimizer.state()
        return
    spool = Spool(state.spool)
    where = f"{rank.of} ranks of {hardware}" if rank.of > 1 else str(hardware)
    _begin(assignment, spool, job, where, resumed, report)
    writer = CheckpointWriter(state.checkpoints, bundle, runtime.resume)
    guard = Safeguard(runtime.resume, rank, writer, resumed, assignment.limits, spool.flush)
    try:
        optimizer = train(
            job, runtime, hardware, (spool, Progress(job.steps, report)), periodic, guard
        )
    except DivergedError as error:
        listing = state.folder / "diverged.txt"
        write_atomically(listing, "".join(f"{name}\n" for name in error.samples).encode())
        raise CapsightError(f"{error}\nThe batch's images are listed in {listing}.") from error
    kept = optimizer.state() if config.train.keep_optimizer else None
    _finish(state, spool, bundle, kept, keeper, job, guard.seconds, report)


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


def _keep_version(bundle: Bundle, folder: Path | None, last: int, step: int) -> dict[str, float]:
    if folder and step < last:
        replace(bundle, optimizer_state=None).save(folder / str(step))
        flush_to_disk(*(folder / str(step)).iterdir())
    return {}


def _begin(
    assignment: Assignment,
    spool: Spool,
    job: Job,
    where: str,
    resumed: Reached | None,
    report: Report,
) -> None:
    config, earlier = assignment.config, spool.record()
    count = sum(parameter.numel() for parameter in job.network.parameters())
    report(f"Training {count:,} parameters on {job.epoch_size:,} images ({where})")
    tags = assignment.tags | {"hardware": where, "parameter_count": str(count)}
    settings = config.model_dump(mode="json", exclude={"evaluate", "registry", "promotion"})
    settings["train"]["steps"] = job.steps
    if resumed:
        report(f"Resuming from step {resumed.step}, in {assignment.state.folder}")
        before = earlier.tags.get("hardware", where)
        commit = earlier.tags.get("mlflow.source.git.commit", "none")
        tags[f"until_step.{resumed.step}"] = f"{before}; commit {commit}"
        if before != where:
            report(f"It was on {before}, so its weights will differ from an unbroken run's.")
    spool.add(
        status="RUNNING",
        experiment=config.runtime.experiment,
        tags=tags,
        labels=assignment.labels,
        # MLflow's cannot change, so those of `runtime` are the first attempt's.
        **({} if earlier.parameters else {"parameters": as_text(settings)}),
    )


def _finish(
    state: RunState,
    spool: Spool,
    bundle: Bundle,
    optimizer_state: dict[str, Tensor] | None,
    keeper: BestKeeper | None,
    job: Job,
    seconds: float,
    report: Report,
) -> None:
    bundle = keeper.load() if keeper else bundle
    replace(bundle, optimizer_state=optimizer_state).save(state.model)
    curves = spool.record().curves
    steps = job.steps - int(curves["train"][0]["step"]) + 1
    summary = {
        "train_loss": curves["train"][-1]["loss"],
        "val_loss": curves["val"][-1]["loss"],
        "seconds": round(seconds, 1),
        "images_per_second": round(steps * job.train.batch_size / seconds, 1),
    }
    if keeper and (best := keeper.best):
        summary["best_step"] = best["step"]
        spool.add(tags={"best_step": str(best["step"])})
        report(f"Kept step {best['step']}, with {keeper.metric} {best['value']:.4g}")
    spool.flush()
    flush_to_disk(*state.model.iterdir())
    write_json(state.summary, summary)
    flush_to_disk(state.summary, state.folder)
