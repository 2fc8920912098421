"""Finds the run's state, has its ranks train, and writes the bundle and its record."""

import os
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from capsight.config.schema import Config
from capsight.config.sections.data import CORRECTIONS
from capsight.data.shards import Shards
from capsight.data.text.tokenizer import Tokenizer
from capsight.errors import CapsightError, Pruned
from capsight.evaluation.signature import signature
from capsight.models.hardware import choose_hardware
from capsight.pipeline import checks
from capsight.pipeline.contexts import workspace_context
from capsight.pipeline.dvc.stage import StageRun
from capsight.pipeline.lineage_files import lineage_files, uncommitted_patch
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.provenance import CONTENT_TAG, git_tags, labelled_content, provenance_tags
from capsight.pipeline.run_state import RunState, all_states, identity, retire_recorded
from capsight.pipeline.runs.folder import RunFolder, header_of
from capsight.pipeline.streaming import catalog_of, recorded_inputs, remote_checkpoints
from capsight.steps.pretrain.start import keep_whole
from capsight.steps.pretrain.training_run import TrainingRun, pretrain
from capsight.tracking.event_log import EventLog
from capsight.tracking.sync_daemon import tracked
from capsight.training.checkpoint_manager import Limits
from capsight.training.checkpoints import newest_first, step_of
from capsight.training.distributed.launcher import STOP_FILE, local_ranks, run_locally
from capsight.training.distributed.ray_train import run_on_ray
from capsight.training.distributed.world import (
    SINGLE_PROCESS,
    World,
    from_first_rank,
    is_launched,
    joined,
)
from capsight.training.faults import TRAINING_MEMORY, explained_faults
from capsight.utils.files import folder_digest, link_or_copy, write_atomically
from capsight.utils.terminal import report


def run(stage: StageRun) -> None:
    paths, config = stage.paths, stage.config
    with explained_faults(TRAINING_MEMORY):
        if not is_launched():
            _lead(stage, None)
            return
        with joined(config.runtime) as world:
            if world.rank == 0:
                _lead(stage, world)
            elif training := from_first_rank(None, world):
                # This host's workspace may lie elsewhere than the first one's.
                state = RunState(paths.runs / training.state.folder.name)
                pretrain(replace(training, paths=paths, state=state), report)


def _lead(stage: StageRun, launched: World | None) -> None:
    """`launched` is this process's rank, if torchrun gave it one."""
    paths, config, started = stage.paths, stage.config, time.time()
    checks.check_training_and_evaluation(paths.root, config)
    retire_recorded(paths)
    known_by, header = identity(config, data_digests(paths, config)) | stage.code, header_of(paths)
    state = RunState.of(paths, known_by, config)
    patch = header.patch if header else uncommitted_patch(paths, config)
    files = lineage_files(stage.params_text, patch, paths.data_report / CORRECTIONS)
    if paths.run:
        RunFolder(paths.run).note(state=state.folder.name)
    if not state.folder.exists():
        stopped = (
            other
            for other in all_states(paths)
            if newest_first(other.checkpoints) and not other.is_held
        )
        if other := next(stopped, None):
            differences = ", ".join(other.differences(known_by, config))
            report(f"A new run: the stopped one in {other.folder} differs in {differences}.")
    with state.held(known_by):
        event_log, is_finished = EventLog(state.event_log), state.is_finished
        training = None if is_finished else _training_run(paths, config, state, started)
        from_first_rank(training, launched or SINGLE_PROCESS)
        if training:
            with tracked(event_log, paths.store):
                _train(training, launched)
        else:
            report(f"This run has finished already. Its model is taken from {state.folder}.")
            event_log.end("FINISHED")
        stage.verify()
        _publish(paths, state, event_log, files)
        if uploaded := remote_checkpoints(paths, config.runtime, state):
            uploaded.clear()


def data_digests(paths: WorkspacePaths, config: Config) -> dict[str, str]:
    images = Shards(paths.prepared, ["train", "val"])
    checks.check_objective(config, images.kind)
    if config.train.streaming.enabled:
        digests = recorded_inputs(paths)
    else:
        digests = _content_digests(paths, images, config.model.needs_vocabulary)
    context = workspace_context(paths, config, report, choose_hardware("cpu"))
    for name, task in config.train.checks.tasks.items():
        if Path(task.data) != WorkspacePaths.prepared:
            digests[f"check {name}"] = signature(task.model_copy(update={"split": "val"}), context)
    return digests


def _content_digests(paths: WorkspacePaths, images: Shards, has_vocabulary: bool) -> dict[str, str]:
    digests = {"prepared": images.content_digest()}
    if has_vocabulary:
        tokens = Shards(paths.tokens, "train")
        tokens.check_tokens(len(Tokenizer.load(paths.vocabulary)))
        digests["tokens"] = tokens.content_digest()
        digests["vocabulary"] = folder_digest(paths.vocabulary)
    return digests


def _training_run(
    paths: WorkspacePaths, config: Config, state: RunState, started: float
) -> TrainingRun:
    header = header_of(paths)
    labels, tags = (header.tags, header.git) if header else ({}, git_tags(paths))
    if name := paths.run.name if paths.run else os.environ.get("DVC_EXP_NAME"):
        labels.setdefault("mlflow.runName", name)
    minutes = config.runtime.time_limit_minutes
    limits = Limits(
        deadline=started + 60 * minutes if minutes else None,
        stop_file=state.folder / "ray" / STOP_FILE if config.runtime.ray.enabled else None,
    )
    tags |= provenance_tags(paths, config.data)
    if not config.train.streaming.enabled:  # It would open every shard.
        tags[CONTENT_TAG] = labelled_content(paths)
    pruning, catalog = header.pruning if header else None, catalog_of(paths, config.runtime)
    return TrainingRun(paths, config, state, tags, labels, limits, pruning, catalog)


def _train(training: TrainingRun, launched: World | None) -> None:
    runtime, work = training.config.runtime, partial(pretrain, training)
    try:
        if launched and runtime.ray.enabled:
            raise CapsightError("torchrun and runtime.ray.enabled both start ranks. Drop one.")
        if runtime.ray.enabled:
            run_on_ray(work, runtime, training.state.folder / "ray")
        elif not launched and (ranks := local_ranks(runtime)) > 1:
            run_locally(work, runtime, ranks)
        else:
            work(report)
    except Pruned:
        shutil.rmtree(training.state.checkpoints, ignore_errors=True)
        raise
    except KeyboardInterrupt:
        for checkpoint in newest_first(training.state.checkpoints)[:1]:
            # Checkpoints are pruned, and a new run may want to start from this one.
            step = step_of(checkpoint)
            folder = training.paths.interrupted / f"{time.strftime('%Y%m%d-%H%M%S')}-step-{step}"
            report(f"Stopped after step {step}. The same command resumes from there.")
            keep_whole(training.paths, training.config, checkpoint, folder, report)
            report(f"Its weights and optimiser state are also in {folder}.")
        raise


def _publish(
    paths: WorkspacePaths, state: RunState, event_log: EventLog, sources: dict[str, str]
) -> None:
    shutil.rmtree(state.checkpoints, ignore_errors=True)
    shutil.rmtree(paths.training, ignore_errors=True)
    link_or_copy(state.model, paths.model)
    if state.versions.exists():
        link_or_copy(state.versions, paths.checkpoints)
    record = event_log.record()
    record.run_id = event_log.delivered().get("run_id", event_log.id)
    record.save(paths.training)
    for name, text in sources.items():
        write_atomically(paths.lineage / name, text.encode())
    write_atomically(paths.pretrain_metrics, state.summary.read_bytes())
