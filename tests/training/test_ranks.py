"""Real processes, joined by gloo."""

import signal
import sys
import time
from functools import partial

import pytest
import torch
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from attempts import Run, on_ranks, with_slow_packing
from capsight.config.sections.runtime import RuntimeConfig
from capsight.errors import CapsightError, TransientError
from capsight.training.checkpoint_manager import Limits
from capsight.training.distributed.launcher import _root_cause, run_locally
from support import CHECKOUT
from tiny_models import contrastive

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="untested elsewhere"),
    pytest.mark.xdist_group("ranks"),
]
# SGD, since Adam makes a whole step of a gradient that is only rounding error.
BASE = {
    "optimizer": {"name": "sgd", "lr": 0.02, "backbone_lr": 0.02},
    "model.head.dropout": 0.0,
    "train.steps": 7,
}
CASES = {
    "frozen": {"model.backbone.frozen": True, "train.batch_size": 11, "train.micro_batch_size": 3},
    "synchronized": {"train.sync_batch_norm": True, "train.batch_size": 11},
    "recomputed": {"train.sync_batch_norm": True, "train.recompute": True},
    "same passes": {"train.micro_batch_size": 5, "model.head.dropout": 0.3},
}
# Its first gradients overflow at the scaler's first scale.
FP16 = {
    "train": {"precision": "fp16", "micro_batch_size": 3, "token_term": 20.0},
    "images.resolution": 16,
}
# That metric never changes, so the first check stays the best.
IMPATIENT = {"every": 2, "patience": 2, "tasks.pairs.kind": "retrieval"}
IMPATIENT["keep_best"] = {"metric": "check/pairs/images", "better": "higher"}
SHARDED, ONE_STEP = {"runtime.shard_optimizer": True}, Limits(deadline=time.time())


@pytest.fixture(scope="module")
def runs(corpus, hub, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")

    def named(name, overrides):
        return runs.setdefault(name, Run.on(corpus, root, name, BASE | overrides))

    runs = {}
    elastic = named("elastic", CASES["frozen"])
    cases = CASES | {
        "cached": contrastive(hub, {"frozen": True})
        | {"train.batch_size": 11, "train.checks": IMPATIENT},
        "lora": contrastive(hub, {"lora_rank": 2})
        | {"model.objective": "contrastive_captioning", "train.micro_batch_size": 3},
    }
    for_one = [(named(f"1 {name}", value), None, None) for name, value in cases.items()]
    for_two = [(named(f"2 {name}", value), None, None) for name, value in cases.items()]
    for_two += [(named("2 sharded", CASES["same passes"]), SHARDED, None)]
    for_two += [(named("2 fp16 whole", FP16), None, None)]
    for_two += [
        (named("2 fp16 broken", FP16), SHARDED, item) for item in (ONE_STEP, ONE_STEP, None)
    ]
    for_three = [(named("3 whole", {}), None, None)]
    for_three += [(named("3 broken", {}), SHARDED, limits) for limits in (ONE_STEP, ONE_STEP, None)]
    on_ranks([*for_one, (elastic, None, ONE_STEP)], print)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(CHECKOUT / "tests"), prepend=":")
        for ranks, attempts in (
            (3, [*for_three, (elastic, SHARDED, ONE_STEP)]),
            (2, [*for_two, (elastic, None, None)]),
        ):
            run_locally(partial(on_ranks, attempts), RuntimeConfig(device="cpu"), ranks)
    return runs


def assert_close(run, other, but=()):
    value, others = (
        {k: v for k, v in r.tensors().items() if not k.endswith(but)} for r in (run, other)
    )
    torch.testing.assert_close(value, others, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["frozen", "synchronized", "recomputed", "cached", "lora"])
def test_two_ranks_match_one(runs, name):
    two, one = runs[f"2 {name}"], runs[f"1 {name}"]
    assert_close(two, one)
    assert two.points() == [(*key, pytest.approx(value, rel=1e-4)) for *key, value in one.points()]


def test_all_ranks_stop_when_patience_runs_out(runs):
    assert [step for name, step, _ in runs["2 cached"].points() if name.endswith("/images")] == [
        2,
        4,
        6,
    ]


def test_ranks_that_make_the_same_passes_match_with_dropout_and_plain_batch_norm(runs):
    averages = ("running_mean", "running_var", "num_batches_tracked")
    assert_close(runs["2 same passes"], runs["1 same passes"], but=averages)


@pytest.mark.parametrize(
    ("first", "second"),
    [("2 sharded", "2 same passes"), ("3 broken", "3 whole"), ("2 fp16 broken", "2 fp16 whole")],
)
def test_sharding_and_resuming_change_no_bit(runs, first, second):
    torch.testing.assert_close(runs[first].tensors(), runs[second].tensors(), rtol=0, atol=0)
    assert runs[first].points() == runs[second].points()


def test_fp16_skips_the_steps_that_overflow_on_all_ranks_and_trains_on(runs):
    state = runs["2 fp16 whole"].tensors()
    skipped = 16 - state["scaler/scale"].log2()
    assert 1 <= skipped <= 7 - state["scaler/_growth_tracker"] < 7
    assert all(item.isfinite().all() for item in state.values())


def test_the_other_ranks_outwait_the_timeout_while_the_first_packs(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tests"), prepend=":")
    run = Run.on(corpus, tmp_path, "run", {"train.steps": 1})
    run_locally(partial(with_slow_packing, run), RuntimeConfig(device="cpu"), 2)
    assert run.state.summary.exists()


def test_a_wrong_network_interface_is_named_and_not_retried(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuchif0")
    with pytest.raises(CapsightError, match=r"(?s)cannot communicate.*nosuchif0") as caught:
        run_locally(print, RuntimeConfig(device="cpu"), 2)
    assert not isinstance(caught.value, TransientError)


def test_a_rank_that_nccl_aborted_gets_no_advice_about_memory():
    said = {}
    for number in (signal.SIGABRT, signal.SIGKILL):
        failure = ProcessFailure(local_rank=1, pid=0, exitcode=-number, error_file="")
        said[number.name] = str(_root_cause([], {1: failure}))
    assert ["memory" in item for item in said.values()] == [False, True]
    assert "runtime.rank_timeout_minutes" in said["SIGABRT"]


def test_a_run_goes_from_one_rank_to_three_to_two_with_the_same_batches(runs):
    assert runs["elastic"].rows() == runs["1 frozen"].rows()
    assert [len(rows) for rows in runs["elastic"].rows().values()] == [11] * 7
    assert_close(runs["elastic"], runs["1 frozen"])


@pytest.mark.gpu
def test_two_gpus_match_one(corpus, tmp_path, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tests"), prepend=":")
    settings = BASE | CASES["frozen"] | SHARDED | {"runtime.device": "cuda"}
    one, two = (Run.on(corpus, tmp_path, name, settings) for name in "12")
    one.attempt()
    run_locally(partial(on_ranks, [(two, None, None)]), RuntimeConfig(device="cuda"), 2)
    assert_close(two, one)
