"""Finds the run's state, has its ranks train, and writes the bundle and its record."""

import json
import os
import shutil
import time
from functools import partial
from pathlib import Path

from capsight.config.schema import Config
from capsight.data.shards import Shards
from capsight.errors import CapsightError
from capsight.evaluation.setting import Setting
from capsight.evaluation.signature import signature
from capsight.files import folder_digest, link_or_copy, write_atomically
from capsight.models.hardware import choose_hardware
from capsight.steps.pretraining import Assignment, pretrain
from capsight.terminal import report
from capsight.tracking.courier import tracked
from capsight.tracking.provenance import provenance_tags
from capsight.tracking.sources import sources
from capsight.tracking.spool import Spool
from capsight.training.checkpoints import newest_first, step_of
from capsight.training.faults import TRAINING_MEMORY, explained_faults
from capsight.training.launching import local_ranks, run_locally
from capsight.training.on_ray import STOP_FILE, run_on_ray
from capsight.training.ranks import ALONE, Rank, from_all_ranks, is_launched, joined
from capsight.training.safeguard import Limits
from capsight.workspace import checks, layout
from capsight.workspace.environment import RUN_TAGS
from capsight.workspace.run_state import RunState, all_states, identity, retire_recorded


def run(config: Config) -> None:
    checks.check_training_and_evaluation(Path.cwd(), config)
    with explained_faults(TRAINING_MEMORY):
        if not is_launched():
            _lead(config, None)
            return
        with joined(config.runtime) as rank:
            if rank.number == 0:
                _lead(config, rank)
            elif assignment := from_all_ranks(None, rank)[0]:
                pretrain(assignment, report)


def _lead(config: Config, launched: Rank | None) -> None:
    """`launched` is this process's rank, if torchrun gave it one."""
    root, home, started = Path.cwd(), layout.home(), time.time()
    retire_recorded(home, root)
    known_by, files = identity(config, data_digests(config)), sources(root)
    state = RunState.of(home, known_by)
    if not state.folder.exists():
        stopped = (other for other in all_states(home) if newest_first(other.checkpoints))
        if other := next(stopped, None):
            differences = ", ".join(other.differences(known_by))
            report(f"A new run: the stopped one in {other.folder} differs in {differences}.")
    with state.held(known_by):
        spool, is_finished = Spool(state.spool), state.summary.exists()
        assignment = None if is_finished else _assignment(config, state, started)
        from_all_ranks(assignment, launched or ALONE)
        if assignment:
            with tracked(spool):
                _train(assignment, launched)
        else:
            report(f"This run has finished already. Its model is taken from {state.folder}.")
            spool.end("FINISHED")
        _publish(state, spool, files)


def data_digests(config: Config) -> dict[str, str]:
    images = Shards(layout.PREPARED, ["train", "val"])
    checks.check_objective(config, images.kind)
    digests = {"prepared": images.content_digest()}
    if not config.model.uses_labels:
        digests["tokens"] = Shards(layout.TOKENS, "train").content_digest()
        digests["vocabulary"] = folder_digest(layout.VOCABULARY)
    setting = Setting(config.runtime, choose_hardware("cpu"), layout.CACHE, report)
    for name, task in config.train.checks.tasks.items():
        digests[f"check {name}"] = signature(task.model_copy(update={"split": "val"}), setting)
    return digests


def _assignment(config: Config, state: RunState, started: float) -> Assignment:
    labels = json.loads(os.environ.get(RUN_TAGS) or "{}")
    if name := os.environ.get("DVC_EXP_NAME"):
        labels.setdefault("mlflow.runName", name)
    minutes = config.runtime.time_limit_minutes
    limits = Limits(
        deadline=started + 60 * minutes if minutes else None,
        stop_file=state.folder / "ray" / STOP_FILE if config.runtime.ray.enabled else None,
    )
    return Assignment(config, state, provenance_tags(Path.cwd(), config), labels, limits)


def _train(assignment: Assignment, launched: Rank | None) -> None:
    runtime, work = assignment.config.runtime, partial(pretrain, assignment)
    try:
        if launched and runtime.ray.enabled:
            raise CapsightError("torchrun and runtime.ray.enabled both start ranks. Drop one.")
        if runtime.ray.enabled:
            run_on_ray(work, runtime, assignment.state.folder / "ray")
        elif not launched and (ranks := local_ranks(runtime)) > 1:
            run_locally(work, runtime, ranks)
        else:
            work(report)
    except KeyboardInterrupt:
        for checkpoint in newest_first(assignment.state.checkpoints)[:1]:
            # Checkpoints are pruned, and a new run may want to start from this one.
            step = step_of(checkpoint)
            folder = layout.INTERRUPTED / f"{time.strftime('%Y%m%d-%H%M%S')}-step-{step}"
            link_or_copy(checkpoint, folder)
            report(f"Stopped after step {step}. The same command goes on from there.")
            report(f"Its weights and optimiser state are also in {folder}.")
        raise


def _publish(state: RunState, spool: Spool, sources: dict[str, str]) -> None:
    shutil.rmtree(state.checkpoints, ignore_errors=True)
    shutil.rmtree(layout.TRAINING, ignore_errors=True)
    link_or_copy(state.model, layout.MODEL)
    if state.versions.exists():
        link_or_copy(state.versions, layout.CHECKPOINTS)
    record = spool.record()
    record.run_id = spool.delivered().get("run_id", spool.id)
    record.save(layout.TRAINING)
    for name, text in sources.items():
        write_atomically(layout.SOURCES / name, text.encode())
    write_atomically(layout.PRETRAIN_METRICS, state.summary.read_bytes())
