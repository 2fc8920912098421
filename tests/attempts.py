"""Attempts at one training run, as the stage makes them but with no DVC and no MLflow."""

import contextlib
import json
import os
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

from torch import nn
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.nn.functional import silu

from capsight.errors import Paused
from capsight.inference.bundle import Bundle
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.run_state import RunState
from capsight.steps.pretrain import training_run
from capsight.steps.pretrain.training_run import TrainingRun, pretrain
from capsight.tracking.event_log import EventLog
from capsight.training.checkpoint_manager import Limits
from capsight.training.checkpoints import newest_first, step_of
from capsight.training.distributed.world import current_world
from capsight.training.loading.batches import TrainingBatches
from capsight.training.running_metrics import is_timing
from support import tiny_config

# 48 images in batches of 10 end no epoch on a step, and checkpoints fall between reports.
EVENTFUL = {
    "evaluate.shapes": None,
    "images.train_transforms": [
        "random_resized_crop",
        "horizontal_flip",
        "color_jitter",
        "normalize",
    ],
    "model.head.dropout": 0.2,
    "train": {"steps": 13, "batch_size": 10, "precision": "fp32", "keep_optimizer": True},
    "runtime": {"device": "cpu", "log_every": 4, "validate_every": 6},
    "runtime.resume": {"every_steps": 3, "every_seconds": None},
}


class Crash(BaseException):
    pass


@dataclass
class Run:
    root: Path
    name: str
    overrides: dict

    @classmethod
    def on(cls, corpus, root, name="run", overrides=None):
        if not (root / "artifacts").exists():
            (root / "artifacts").symlink_to(corpus.folder)
        return cls(root, name, overrides or {})

    @property
    def state(self):
        return RunState(self.root / self.name)

    def attempt(self, overrides=None, limits=None, on_report=None, base=EVENTFUL):
        """Gives what it reported."""
        config, said = tiny_config(base, self.overrides, overrides), []

        def report(line):
            said.append(line)
            if on_report:
                on_report(line)

        self.state.folder.mkdir(exist_ok=True)
        pretrain(
            TrainingRun(WorkspacePaths(self.root), config, self.state, {}, {}, limits or Limits()),
            report,
        )
        return "\n".join(said)

    def crash(self, at, overrides=None):
        def crash(line):
            if line.startswith(at):
                raise Crash

        with contextlib.suppress(Crash):
            self.attempt(overrides, on_report=crash)
        assert not self.state.summary.exists()

    def saved_steps(self):
        return [step_of(checkpoint) for checkpoint in newest_first(self.state.checkpoints)]

    def tensors(self):
        bundle = Bundle.load(self.state.model)
        return bundle.network.state_dict() | (bundle.optimizer_state or {})

    def points(self):
        """From the lines themselves, where a repeated point would show."""
        events, _ = EventLog(self.state.event_log).read()
        return sorted(
            (name, event["step"], 0 if is_timing(name) else value)
            for event in events
            for name, value in event.get("metrics", {}).items()
        )

    def rows(self):
        """Of each step, on all ranks of all attempts."""
        seen = {}
        for path in sorted(self.root.glob(f"{self.name}-rows-*")):
            for step, rows in map(json.loads, path.read_text().splitlines()):
                seen.setdefault(step, []).extend(rows)
        return seen


def on_ranks(attempts, report):
    """Several in one launch, since starting the ranks takes longer than any of them."""
    plain = TrainingBatches.__call__
    for run, overrides, limits in attempts:
        log = run.root / f"{run.name}-rows-{current_world().rank}"

        def noted(batches, step, log=log):
            batch = plain(batches, step)
            with log.open("a") as file:
                print(json.dumps([step, [row for part in batch for row in part.rows]]), file=file)
            return batch

        TrainingBatches.__call__ = noted
        try:
            # Rounding decides which side of a ReLU some values fall on, and training magnifies it.
            smooth = patch.object(nn.ReLU, "forward", lambda _, values: silu(values))
            # Other tests must not find this network's features under the real one's name.
            apart = patch.dict(os.environ, CAPSIGHT_CACHE=str(run.root / "smooth-cache"))
            with smooth, apart, contextlib.suppress(Paused):
                run.attempt(overrides, limits)
        finally:
            TrainingBatches.__call__ = plain


def with_slow_packing(run, report):
    """The first rank takes three times the ranks' timeout over its evaluation data."""
    packed, plain = run.root / "packed", training_run.with_micro_batch

    def pack(*_):
        time.sleep(3)
        packed.touch()

    def begin(*arguments):
        assert packed.exists()
        _set_pg_timeout(timedelta(minutes=5))
        return plain(*arguments)

    _set_pg_timeout(timedelta(seconds=1))
    with patch.multiple(training_run, suited_task=pack, with_micro_batch=begin):
        run.attempt()
