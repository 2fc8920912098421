import json
import os
import shutil
import signal
import sys
import time

import pytest
import torch

from attempts import EVENTFUL, Run
from capsight.data.shards import Shards
from capsight.errors import CapsightError, Paused
from capsight.inference.bundle import Bundle
from capsight.models.weights import read_safetensors
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.run_state import RunState, identity
from capsight.steps.pretrain.start import keep_whole
from capsight.training.checkpoint_manager import CheckpointManager, Limits
from capsight.training.checkpoints import CheckpointWriter, newest_first
from capsight.training.distributed.world import SINGLE_PROCESS
from capsight.utils.interrupts import STOP_SIGNALS, interrupt_once
from support import FIXTURES, prepare_from, tiny_config, write_image
from tiny_models import contrastive

SGD = {"optimizer": {"name": "sgd", "nesterov": True, "lr": 0.05, "backbone_lr": 0.05}}
RECIPE = {
    "optimizer": {"name": "muon", "average_decay": 0.9},
    "images.start_resolution": 32,
    "train": {"captions_per_image": "all", "token_term": 0.5, "parallel_share": 0.3},
}
# The highest loss is the earliest, so it is from before the crash.
BEST = {"every": 2, "keep_best": {"metric": "val/loss", "better": "higher"}}


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
    run = Run.on(corpus, tmp_path_factory.mktemp("unbroken"))
    run.attempt()
    return run


@pytest.fixture
def run(corpus, tmp_path):
    return Run.on(corpus, tmp_path)


def assert_identical(run, other):
    torch.testing.assert_close(run.tensors(), other.tensors(), rtol=0, atol=0)
    assert run.points() == other.points()


@pytest.mark.parametrize(
    "overrides",
    [
        {"train.micro_batch_size": 4, "train.length_bucketing": {"enabled": True, "batches": 2}},
        SGD | {"model.objective": "masked_lm", "train.recompute": True},
        SGD | {"train.precision": "fp16", "model.backbone.frozen": True},
        {"train.keep_optimizer": False, "train.checks": BEST, "train.checkpoint_every": 5},
        RECIPE | {"train.keep_optimizer": False, "runtime.resume.in_background": False},
        pytest.param(
            SGD
            | {
                "runtime.device": "cuda",
                "train.precision": "fp16",
                "train.deterministic": True,
            },
            marks=pytest.mark.gpu,
        ),
    ],
    ids=["adamw", "sgd", "scaler", "best", "recipe", "cuda"],
)
def test_a_run_that_crashes_twice_ends_as_an_unbroken_one(corpus, tmp_path, overrides):
    whole, broken = (Run.on(corpus, tmp_path, name, overrides) for name in ("whole", "broken"))
    whole.attempt()
    broken.crash("step 4/")
    broken.crash("step 8/", {"runtime.workers": 2})
    assert "Resuming from step 6," in broken.attempt({"runtime.workers": 1})
    assert_identical(broken, whole)
    versions = [sorted(p.name for p in item.state.versions.glob("*")) for item in (broken, whole)]
    assert versions == [["10", "5"] if "train.checks" in overrides else []] * 2
    if "train.precision" in overrides:
        assert broken.tensors()["scaler/_growth_tracker"] > 0


def test_a_crash_during_validation_loses_no_point(run, unbroken, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("capsight.evaluation.tasks.loss.Loss.steps", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run.attempt()
    assert "Resuming from step 6," in run.attempt()
    assert_identical(run, unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_checkpoints_first(run, unbroken, number, request, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    before = {item: signal.getsignal(item) for item in STOP_SIGNALS}
    request.addfinalizer(lambda: [signal.signal(*pair) for pair in before.items()])
    interrupt_once()
    with pytest.raises(KeyboardInterrupt):
        run.attempt(
            on_report=lambda line: line.startswith("step 4/") and signal.raise_signal(number)
        )
    assert run.saved_steps() == [4, 3]
    run.attempt()
    assert_identical(run, unbroken)


def test_a_time_limit_checkpoints_first_and_each_attempt_gains_a_step(run, unbroken):
    for step in (1, 2):
        with pytest.raises(
            Paused, match=f"time_limit_minutes is used up, and step {step} is saved"
        ):
            run.attempt(limits=Limits(deadline=time.time()))
    run.attempt()
    assert_identical(run, unbroken)


def test_checkpoints_go_by_steps_or_by_time_and_only_the_last_few_stay(run, unbroken):
    assert unbroken.saved_steps() == [13, 12, 9]
    run.crash(
        "step 8/", {"runtime.resume": {"every_steps": None, "every_seconds": 1e-9, "keep": 2}}
    )
    assert sorted(path.name for path in run.state.checkpoints.iterdir()) == [
        *("step-000000006", "step-000000007")
    ]


def test_the_automatic_interval_follows_what_a_checkpoint_costs(tmp_path, corpus, monkeypatch):
    clock, config = [0.0], tiny_config().runtime.resume
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    writer = CheckpointWriter(tmp_path, corpus.bundle(), config)
    for cost, interval in ((0.01, 15), (0.5, 50), (60, 1800)):
        clock[0], writer.seconds_writing = 0.0, cost
        manager = CheckpointManager(config, SINGLE_PROCESS, writer)
        while not manager.verdict(1, False).save:
            clock[0] += 1
        assert clock[0] == interval - 1  # The next step would end on it.


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(folder / "weights.safetensors"),
        lambda folder: (folder / "optimizer.safetensors").unlink(),
        lambda folder: (folder / "progress.json").write_text("{}"),
        lambda folder: (folder / "checkpoint.json").write_text(""),
    ],
    ids=["a bit", "a file", "progress", "header"],
)
def test_a_damaged_checkpoint_falls_back_with_a_warning(run, unbroken, damage):
    run.crash("step 12/")
    newest = newest_first(run.state.checkpoints)[0]
    shutil.copytree(newest, run.state.checkpoints / "draft")  # As a kill in mid-write leaves it.
    damage(newest)
    said = run.attempt()
    assert f"warning: {newest} is damaged" in said
    assert "Resuming from step 6," in said
    assert_identical(run, unbroken)


def test_with_every_checkpoint_damaged_the_run_starts_again(run, unbroken):
    run.crash("step 8/")
    for checkpoint in newest_first(run.state.checkpoints):
        flip_a_bit(checkpoint / "optimizer.safetensors")
    with (run.state.event_log / "events.jsonl").open("r+b") as lines:
        lines.truncate(lines.seek(0, 2) - 20)
    assert "Going back to the start" in run.attempt()
    assert_identical(run, unbroken)


def test_a_newer_releases_checkpoint_is_not_taken_for_damage(run):
    run.crash("step 4/")
    (newest_first(run.state.checkpoints)[0] / "checkpoint.json").write_text('{"format_version": 9}')
    with pytest.raises(CapsightError, match="Upgrade capsight"):
        run.attempt()
    assert run.saved_steps() == [3]


def test_a_run_is_known_by_what_decides_its_result(tmp_path):
    def folder(overrides=None, data="a"):
        config = tiny_config(overrides)
        return RunState.of(
            WorkspacePaths(tmp_path), identity(config, {"prepared": data}), config
        ).folder

    changes = [
        *({"train.seed": 1}, {"train.steps": 7}, {"optimizer.lookahead.alpha": 0.4}),
        *({"model.head.dropout": 0.1}, {"images.resolution": 32}, {"tokenize.max_length": 9}),
        *({"start_from": {"path": "m", "sha256": digest}} for digest in "ab"),
    ]
    assert len({folder(), folder(data="b"), *map(folder, changes)}) == len(changes) + 2
    harmless = {
        "runtime": {"devices": 2, "workers": 3},
        "evaluate.shapes": None,
        "registry.name": "b",
    }
    assert folder(harmless) == folder()


def test_two_processes_cannot_train_one_run(tmp_path, monkeypatch):
    monkeypatch.setattr("capsight.pipeline.run_state._SECONDS_FOR_THE_LOCK", 0)
    state, message = RunState(tmp_path), f"process {os.getpid()} on .* is already training this run"
    with state.held({}), pytest.raises(CapsightError, match=message), state.held({}):
        pass


def test_data_is_known_by_its_content(tmp_path):
    def digest(name, colour="red", caption="a square"):
        for number in range(4):
            write_image(
                tmp_path / name / f"{number}.bmp", colour if number == 2 else (number, 0, 0)
            )
            (tmp_path / name / f"{number}.txt").write_text(caption if number == 2 else "a shape")
        prepare_from(tmp_path / name, tmp_path / f"{name}.out", validation_share=0.25)
        return Shards(tmp_path / f"{name}.out", ["train", "val"]).content_digest()

    assert digest("first") == digest("moved")
    assert len({digest("same"), digest("b", colour="blue"), digest("c", caption="a circle")}) == 3


@pytest.mark.parametrize("folder", sorted((FIXTURES / "resume").iterdir()), ids=lambda p: p.name)
def test_a_run_that_a_release_stopped_is_found_and_goes_on(folder, tmp_path):
    from capsight.steps.pretrain.stage import data_digests

    expected = json.loads((folder / "expected.json").read_text())
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    paths, config = WorkspacePaths(tmp_path), tiny_config(expected["overrides"])
    shutil.copytree(folder / "state", paths.runs / expected["run"])
    state = RunState.of(paths, identity(config, data_digests(paths, config)), config)
    assert state.folder.name == expected["run"]
    run = Run(tmp_path, "state", {})
    assert "Resuming from step 3," in run.attempt(base=expected["overrides"])
    points = {(name, step): value for name, step, value in run.points()}
    assert points["train/loss", 4] == pytest.approx(expected["train_loss"], rel=1e-4)
    assert points["val/loss", 6] == pytest.approx(expected["val_loss"], rel=1e-4)


@pytest.mark.parametrize(
    "backbone", [{"frozen": True}, {"trained_blocks": 1}, {"lora_rank": 2}], ids=str
)
def test_adapting_resumes_from_checkpoints_without_the_frozen_weights(
    corpus, hub, tmp_path, backbone
):
    checks = {"every": 3, "keep_best": {"metric": "val/loss", "better": "lower"}}
    overrides = contrastive(hub, backbone) | {"train.checks": checks, "train.interpolation": [0.5]}
    whole, broken = (Run.on(corpus, tmp_path, name, overrides) for name in ("whole", "broken"))
    whole.attempt()
    broken.crash("step 8/")
    checkpoint = newest_first(broken.state.checkpoints)[0]
    stored = read_safetensors(checkpoint / "weights.safetensors")
    assert not [name for name in stored if "text_tower" in name or "patch_embedding" in name]
    keep_whole(
        WorkspacePaths(tmp_path),
        tiny_config(EVENTFUL, overrides),
        checkpoint,
        tmp_path / "kept",
        print,
    )
    assert torch.equal(
        Bundle.load(tmp_path / "kept").network.contrastive.log_scale,
        stored["contrastive.log_scale"],
    )
    assert "Resuming from step 6," in broken.attempt()
    assert_identical(broken, whole)


def test_a_run_that_is_out_of_patience_stops_also_after_a_crash(corpus, tmp_path):
    overrides = {"train.keep_optimizer": False, "train.checks": BEST | {"patience": 1}}
    whole, broken = (Run.on(corpus, tmp_path, name, overrides) for name in ("whole", "broken"))
    assert "Stopped at step 4" in whole.attempt()
    broken.crash("Stopped at step 4")
    assert "Kept step 2" in broken.attempt()
    assert_identical(broken, whole)
