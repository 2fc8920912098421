import math

import pytest

from capsight.config.loading import config_from_presets
from capsight.config.metrics import ACCURACIES, Metric
from capsight.config.sections.tasks import CaptionsTask, LowShotTask
from capsight.errors import CapsightError
from capsight.release.gates import judge

DECLARED = (*ACCURACIES, *CaptionsTask.metrics)


def passes(settings, item, champion=None, same_vocabulary=True, metrics=DECLARED):
    config = config_from_presets([], {"promotion": settings}).promotion
    verdicts = judge(
        config,
        {"a": metrics},
        {"a": item},
        champion if champion is None else {"a": champion},
        same_vocabulary,
    )
    assert verdicts
    return all(verdict.passed for verdict in verdicts)


@pytest.mark.parametrize(
    ("gate", "candidate", "champion", "passed"),
    [
        ({"at_least": 0.5}, {"top1": 0.5}, None, True),
        ({"at_least": 0.5}, {"top1": 0.499}, None, False),
        ({"at_most": 0.5}, {"top1": 0.6}, None, False),
        ({"tolerance": 0.1}, {"top1": 0.7}, {"top1": 0.8}, True),
        ({"tolerance": 0.1}, {"top1": 0.69}, {"top1": 0.8}, False),
        ({"tolerance": 0}, {"top1": 0.9}, {"top1": 0.8}, True),
        ({"tolerance": 0.1}, {"top1": 0.0}, None, True),
        ({"at_least": 0.1}, {"top1": 0.5}, {"top1": 0.8}, False),
        *(
            ({"tolerance": 9}, scores, None, False)
            for scores in ({}, {"top1": math.nan}, {"top1": math.inf})
        ),
        *(({"tolerance": 9}, {"top1": 1}, theirs, False) for theirs in ({}, {"top1": math.nan})),
    ],
)
def test_a_gate(gate, candidate, champion, passed):
    assert passes({"gates.eval/a/top1": gate}, candidate, champion) == passed


def test_by_default_each_tasks_main_metric_may_fall_a_fiftieth():
    assert [passes({}, {"top1": value}, {"top1": 0.5}) for value in (0.49, 0.489)] == [True, False]
    assert [passes({}, {"loss": value}, {"loss": 5}) for value in (1, 5.1, 5.2)] == [
        True,
        True,
        False,
    ]
    assert not passes({}, {"loss": 1}, {"loss": 5}, same_vocabulary=False)
    assert not passes({}, {"loss": 1}, {"loss": 5, "cider_d": 0.3})


@pytest.mark.parametrize(
    ("gates", "message"),
    [
        ({"top1": {"at_least": 1}}, "eval/TASK/METRIC"),
        ({"eval/a/b": {"at_least": None}}, "has no condition"),
    ],
)
def test_a_gate_that_could_not_fail_is_refused(gates, message):
    with pytest.raises(CapsightError, match=message):
        config_from_presets([], {"promotion.gates": gates})


@pytest.mark.parametrize(("candidate", "passed"), [(50, False), (2, True), (1, True)])
def test_a_metrics_direction_is_what_its_task_declares(candidate, passed):
    scores, declared = (
        ({"median_rank": candidate}, {"median_rank": 2}),
        [Metric("median_rank", "lower", "rank")],
    )
    gate = {"regression": None, "gates.eval/a/median_rank": {"tolerance": 0.5}}
    assert (
        passes({}, *scores, metrics=declared) == passes(gate, *scores, metrics=declared) == passed
    )
    # Undeclared, it cannot be shown to hold until the gate says which way is better.
    assert not passes(gate, *scores)
    assert passes(gate | {"gates.eval/a/median_rank.better": "lower"}, *scores) == passed


def test_a_wider_spread_is_worse():
    gate = {"regression": None, "gates.eval/a/top1_at_4_std": {"tolerance": 0}}
    found = [
        passes(gate, {"top1_at_4_std": item}, {"top1_at_4_std": 0.1}, metrics=LowShotTask.metrics)
        for item in (0.05, 0.2)
    ]
    assert found == [True, False]
