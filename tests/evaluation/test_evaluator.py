import json
import sys

import pytest
import torch

from capsight.config.sections.tasks import KeepBestConfig
from capsight.errors import CapsightError
from capsight.evaluation.best_checkpoint import BestCheckpoint
from capsight.evaluation.context import Part
from capsight.evaluation.evaluator import Evaluator, Step, Task
from capsight.inference.bundle import Bundle
from support import CHECKOUT, evaluated, sh, tiny_config
from writers import table

LOWEST_LOSS = KeepBestConfig(metric="val/loss", better="lower")


class Summing(Task):
    def sub_model(self, bundle):
        return bundle.seed

    def steps(self, model):
        yield Step(model + 1, {"a": 6.0}, 1)
        yield Step(model + 2, {"a": 2.0, "b": 4.0}, 3)

    def aggregate(self, state, output):
        return [sum(state) + output]

    def reduce(self, model, outputs, folder):
        (total,) = outputs
        return {"total": total}


def test_tasks_fold_and_finish_on_their_own_models_and_start_afresh(corpus):
    evaluator = Evaluator({"first": Summing(), "second": Summing()})
    models = {"first": corpus.bundle(), "second": corpus.bundle(tiny_config({"train.seed": 10}))}
    losses = {"loss": 3.0, "loss_a": 2.0, "loss_b": 1.0}
    for _ in range(2):
        assert evaluator.evaluate(models) == {
            **{"first": losses | {"total": 3}, "second": losses | {"total": 23}}
        }


def test_a_step_limit_draws_from_the_whole_split(corpus, monkeypatch):
    monkeypatch.setattr("capsight.evaluation.context.IMAGES_PER_STEP", 5)
    rows = Part.of(corpus.folder / "prepared", ["train"], step_limit=2).rows
    assert (len(set(rows)), max(rows) > 24, rows == sorted(rows)) == (10, True, True)


def test_the_keeper_holds_a_copy_of_the_best_across_restarts(corpus, tmp_path):
    bundle = corpus.bundle()
    bias, kept = bundle.network.textual.output.bias.data, []
    for step, loss in enumerate([3.0, 2.0, float("nan"), 2.0, 2.5, 1.0, 4.0]):
        bias.fill_(step)
        best_checkpoint = BestCheckpoint(tmp_path, LOWEST_LOSS)
        best_checkpoint.offer(step, {"val/loss": loss}, bundle)
        kept.append(best_checkpoint.load(corpus.bundle()).network.textual.output.bias[0].item())
    assert kept == [0, 1, 1, 1, 1, 5, 5]
    assert len(list(tmp_path.iterdir())) == 2

    highest = BestCheckpoint(tmp_path, KeepBestConfig(metric="val/top1", better="higher"))
    assert [highest.offer(0, {"val/top1": v}, bundle) for v in (0.2, 0.1, 0.3)] == [
        True,
        False,
        True,
    ]
    with pytest.raises(CapsightError, match=r"no val/top1\. Did you mean val/top5"):
        highest.offer(0, {"val/top5": 1}, bundle)


def test_an_interrupted_export_leaves_the_last_best_whole(corpus, tmp_path, monkeypatch):
    bundle = corpus.bundle()
    BestCheckpoint(tmp_path, LOWEST_LOSS).offer(1, {"val/loss": 2.0}, bundle)
    monkeypatch.setattr(bundle.tokenizer, "save", lambda _: sys.exit())
    with pytest.raises(SystemExit):
        BestCheckpoint(tmp_path, LOWEST_LOSS).offer(2, {"val/loss": 1.0}, bundle)
    best_checkpoint = BestCheckpoint(tmp_path, LOWEST_LOSS)
    assert (best_checkpoint.best["step"], type(best_checkpoint.load(corpus.bundle()))) == (
        1,
        Bundle,
    )


def test_checks_in_training_use_val_keep_the_best_and_change_no_weight(corpus, tmp_path):
    data = str(corpus.folder / "classes")
    tuning = {"kind": "finetune", "data": data, "epochs": 1, "batch_size": 8}
    tasks = {"knn": {"kind": "knn", "data": data}, "tuned": tuning}
    dropout = {"model.head.dropout": 0.3, "runtime.validate_every": 2}
    # The worst, since that is surely not the last.
    best_checkpoint = BestCheckpoint(tmp_path, KeepBestConfig(metric="val/loss", better="higher"))
    checks = {"every": 2, "tasks": tasks, "keep_best": {"metric": "val/loss", "better": "higher"}}
    checked, curves = corpus.train(dropout | {"train.checks": checks}, best_checkpoint)
    plain, _ = corpus.train(dropout)
    torch.testing.assert_close(
        checked.network.state_dict(), plain.network.state_dict(), rtol=0, atol=0
    )

    assert list(curves["check/knn/top1"]) == list(curves["check/tuned/top1"]) == [2, 4, 6]
    on_val = evaluated(plain, tasks["knn"] | {"split": "val"}, tmp_path)
    assert curves["check/knn/top1"][6] == on_val["top1"]
    best = evaluated(
        best_checkpoint.load(corpus.bundle()),
        {"kind": "captions", "data": corpus.folder / "prepared"},
        tmp_path,
    )
    assert (best_checkpoint.best["step"], best["loss"]) == (2, pytest.approx(curves["val/loss"][2]))


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        ({"tasks.a": {"kind": "knn", "data": "x", "split": "test"}}, "on a test split"),
        ({"keep_best": {"metric": "eval/a/top1", "better": "higher"}}, "must begin with val/"),
    ],
)
def test_weights_cannot_be_chosen_on_a_test_split(checks, message):
    with pytest.raises(CapsightError, match=message):
        tiny_config({"train.checks": checks})


ON_RANKS = """
import json, os, sys, torch
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from capsight.inference.bundle import Bundle
from support import evaluated

folder, tasks, ranks = Path(sys.argv[2]), json.loads(sys.argv[3]), 3
rank = next((number for number in range(1, ranks) if os.fork() == 0), 0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=ranks)
results = [evaluated(Bundle.load(folder / "bundle"), task, folder / "ranks") for task in tasks]
(folder / f"{rank}.json").write_text(json.dumps(results))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names Linux's loopback device")
def test_three_ranks_give_what_one_does_even_where_one_has_no_data(corpus, tmp_path):
    table(tmp_path / "few")
    knn = {"kind": "knn", "data": str(corpus.folder / "classes")}
    tasks = [
        {"kind": kind, "data": str(corpus.folder / "prepared")}
        for kind in ("captions", "retrieval")
    ]
    tasks += [knn, knn, {"kind": "captions", "data": str(tmp_path / "few")}]
    corpus.train()[0].save(tmp_path / "bundle")
    sh(
        sys.executable,
        "-c",
        ON_RANKS,
        CHECKOUT / "tests",
        tmp_path,
        json.dumps(tasks),
        cwd=tmp_path,
    )
    alone = [evaluated(Bundle.load(tmp_path / "bundle"), task, tmp_path) for task in tasks]
    for rank in range(3):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found == [pytest.approx(metrics, rel=1e-5) for metrics in alone]
