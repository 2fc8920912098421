"""Paired intervals, slices and nDCG."""

import numpy as np
import pytest
import torch
from sklearn.metrics import ndcg_score

from capsight.config.metrics import Metric, headline_metrics
from capsight.config.sections.tasks import ChecksConfig, RetrievalTask
from capsight.evaluation.factory import training_callbacks
from capsight.evaluation.metrics.bootstrap import SampleMean
from capsight.evaluation.metrics.ndcg import shared_caption_ndcg
from capsight.evaluation.metrics.paired import paired_difference
from capsight.evaluation.scoring import ImageScores
from capsight.evaluation.slices import slices_of
from capsight.evaluation.verdict import verdict
from capsight.release.gates import no_worse
from capsight.reporting.verdicts import verdict_lines
from support import context, prepare_from

TOP1 = Metric("top1", "higher", "top-1", is_share=True)


def image_scores(scores, groups=None):
    rows = list(range(len(scores)))
    names, groups = [f"{row}.jpg" for row in rows], rows if groups is None else list(groups)
    return ImageScores(
        "top1", "test", "", "the champion", names, rows, groups, [1.0] * len(rows), list(scores)
    )


def judged(new, old, records=None, excluded=(), groups=None, metric=TOP1):
    found = verdict(
        image_scores(new, groups), image_scores(old, groups), metric, records or {}, excluded
    )
    return {"task": "t", **found}


@pytest.mark.parametrize("groups", [6, 12, 40])
def test_equal_models_are_seldom_called_better_though_groups_move_together(groups):
    random, called = np.random.default_rng(0), []
    for seed in range(300):
        labels = np.repeat(np.arange(groups), random.integers(1, 20, groups))
        gains = random.normal(size=groups)[labels] + 0.3 * random.normal(size=len(labels))
        called.append(paired_difference(gains, np.ones(len(gains)), labels, seed=seed).outcome)
    assert 0 < called.count("better") <= 15


def test_the_interval_is_students_for_normal_differences():
    gains = np.random.default_rng(0).normal(0.2, 1, 1000)
    found, half = (
        paired_difference(gains, np.ones(1000), np.arange(1000)),
        1.96 * gains.std() / 1000**0.5,
    )
    assert found[:3] == pytest.approx(
        [gains.mean(), gains.mean() - half, gains.mean() + half], abs=0.1 * half
    )


def test_five_groups_tell_nothing_and_pass_no_gate():
    found = judged([1.0] * 50, [0.0] * 50, groups=np.arange(50) % 5)
    assert (found["outcome"], found["difference"], found["low"]) == ("cannot tell", 1.0, None)
    assert [gate.passed for gate in no_worse(found, TOP1, 0.02)] == [False]


def test_a_gain_that_cannot_be_told_says_how_many_images_would_tell():
    old = np.arange(100) % 2.0
    new = np.where(np.arange(100) < 19, 1 - old, old)  # Ten are won, and nine lost.
    found = judged(new, old)
    assert (found["outcome"], found["difference"]) == ("cannot tell", pytest.approx(0.01))
    assert 10_000 <= found["images_to_settle"] <= 20_000  # (2.8 * 0.436 / 0.01) ** 2 is 14,900.
    assert [gate.passed for gate in no_worse(found, TOP1, 0.02)] == [False]
    assert [gate.passed for gate in no_worse(judged(old, old), TOP1, 0.02)] == [True]


@pytest.mark.parametrize(
    ("spread", "needed", "advice"),
    [
        (0.01, 210, "These are enough images: any difference is small."),
        (0.06, 300, "About 300 would settle it."),  # (2.8 * 0.06 / 0.01) ** 2 is 282.
    ],
)
def test_a_verdict_never_asks_for_fewer_images_than_it_had(spread, needed, advice):
    old = np.full(210, 0.5)
    found = judged(old + spread * np.resize([1, -1], 210), old)
    assert (found["outcome"], found["images_to_settle"]) == ("cannot tell", needed)
    assert next(verdict_lines(found, [TOP1])).endswith(f"on 210 test images. {advice}")


def test_a_loss_on_one_slice_is_found_beside_a_gain_overall():
    rows = np.arange(400)
    records = {
        row: {"id": f"p{row}", "columns": {"kind": "Milk" if row < 30 else "Fruit"}} for row in rows
    }
    found = judged((rows >= 20) * 1.0, ((rows < 30) | (rows > 200)) * 1.0, records)
    worst = found["worst_slices"][0]
    assert (found["outcome"], worst["value"], worst["outcome"]) == ("better", "Milk", "worse")
    assert worst["difference"] == pytest.approx(-20 / 30)
    assert [row["id"] for row in found["got_worse"]] == ["p0", "p1", "p2", "p3", "p4"]
    assert [(gate.gate, gate.passed) for gate in no_worse(found, TOP1, 0.02)] == [
        ("eval/t/top1", True),
        ("eval/t/top1_slices", False),
    ]
    first, second, _ = verdict_lines(found, [TOP1])
    assert first.startswith("t: Better than the champion: top-1 +37.8 points")
    assert second.startswith("  Clearly worse on kind = Milk: -66.7 points")


def test_many_slices_of_equal_models_are_seldom_called_worse():
    random, alarms = np.random.default_rng(0), 0
    records = {row: {"columns": {"kind": f"k{row % 20}"}} for row in range(400)}
    for _ in range(30):
        slices = judged(*random.normal(size=(2, 400)), records)["worst_slices"]
        alarms += any(part["outcome"] == "worse" for part in slices)
    assert alarms <= 3  # Uncorrected, it would be 12.


def test_images_that_trained_a_model_are_left_out_with_their_groups():
    old = (np.arange(60) < 20) * 1.0
    found = judged(np.full(60, 0.5), old, excluded=set(range(0, 20, 2)), groups=np.arange(60) // 2)
    assert (found["images"], found["trained_on"], found["difference"]) == (40, 20, 0.5)
    none_left = judged(old, old, excluded=set(range(60)))
    assert [gate.passed for gate in no_worse(none_left, TOP1, 0.02)] == [False]


def test_lower_may_be_better():
    found = judged(np.linspace(0, 1, 30), np.full(30, 2.0), metric=TOP1._replace(better="lower"))
    assert (found["outcome"], found["low"] < -1.5 < found["high"] < 0) == ("better", True)


def test_numbers_are_sliced_by_quartile_and_unique_texts_not_at_all():
    found = slices_of([{"price": float(n), "title": f"t{n}", "shop": "one"} for n in range(41)])
    assert [(part.value, len(part.rows)) for part in found] == [
        ("0 to 10", 11),
        ("10 to 20", 10),
        ("20 to 30", 10),
        ("30 to 40", 10),
    ]


def test_an_interval_by_group_is_as_wide_as_its_few_groups_make_it():
    scores = np.repeat(np.random.default_rng(0).normal(size=25), 16)
    by_image, by_group = (
        SampleMean.of(scores).with_interval("m", labels) for labels in (None, np.arange(400) // 16)
    )
    ratio = (by_group["m_high"] - by_group["m_low"]) / (by_image["m_high"] - by_image["m_low"])
    assert ratio == pytest.approx(4, rel=0.15)


def test_ndcg_is_scikit_learns_with_ties_and_takes_the_place_of_r5():
    random, owners = np.random.default_rng(0), np.repeat(np.arange(40), 2)
    queries, scores = random.integers(9, size=80), random.integers(6, size=(9, 40))
    texts = [f"Kind {n}." if at % 2 else f"kind  {n}" for at, n in enumerate(queries)]
    relevant = np.zeros((9, 40))
    relevant[queries, owners] = 1
    found = shared_caption_ndcg(
        texts, torch.tensor(owners), torch.tensor(scores[queries] * 1.0).__getitem__
    )
    assert found["ndcg10"] == pytest.approx(ndcg_score(relevant, scores, k=10))
    assert shared_caption_ndcg(list(map(str, range(80))), torch.tensor(owners), None) == {}
    names = ["mean_recall", "text_to_image_r5", *found]
    assert list(headline_metrics(RetrievalTask.metrics, names)) == ["ndcg10", "mean_recall"]


def test_validation_and_checks_never_open_the_test_split(corpus, tmp_path):
    prepare_from(corpus.folder / "captioned", prepared := tmp_path / "prepared", test_split=True)
    for shard in prepared.glob("test-*.arrow"):
        shard.unlink()
    best = {"metric": "val/loss", "better": "lower"}
    checks = ChecksConfig(tasks={"a": {"kind": "captions", "data": str(prepared)}}, keep_best=best)
    callbacks = training_callbacks(corpus.bundle(), prepared, checks, context(tmp_path))
    validated, checked = (callback.run(1) for callback in callbacks)
    assert validated["val/loss"] == checked["val/loss"] == pytest.approx(checked["check/a/loss"])
