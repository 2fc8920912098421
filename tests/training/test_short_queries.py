"""Columns' values and captions' words, as texts to train on and to be scored by."""

import pytest
import torch

from capsight.config.sections.promotion import PromotionConfig
from capsight.config.sections.tasks import RetrievalTask
from capsight.data.shards import Shards
from capsight.data.short_queries import descriptive_columns, short_queries
from capsight.errors import CapsightError
from capsight.evaluation.tasks.retrieval import _average_precision
from capsight.release.gates import against_start, judge
from pictures import catalogue_row, write_catalogue
from support import FIXTURES, prepare_from
from tiny_models import config_for, trained

ROWS = [
    {
        "kind": ("Food > Milk", "Food > Juice")[n % 2],
        "price": str(n % 3),
        "code": f"X{n % 2}",
        "in_stock": ("yes", "no")[n % 2],
        "photographer": ("Ann Lee", "Bob Ray")[n % 2],
        "note": f"remark {'abcdefghijkl'[n]}x",
    }
    for n in range(12)
]


def test_only_words_that_many_images_share_are_descriptive():
    assert descriptive_columns(ROWS, "auto") == ["kind"]
    assert descriptive_columns(ROWS, ["Note"]) == ["note"]
    with pytest.raises(CapsightError, match="Did you mean kind"):
        descriptive_columns(ROWS, ["kinds"])


def test_an_images_queries_are_its_values_and_the_words_that_tell_it_apart(tmp_path):
    captions = [
        f"The carton with a {('red', 'blue')[n < 6]} cap and no. {n} label" for n in range(12)
    ]
    rows = [catalogue_row(n, caption=captions[n], split="train", **ROWS[n]) for n in range(12)]
    rows += [catalogue_row(12, split="val")]
    prepare_from(write_catalogue(tmp_path / "data", rows), tmp_path / "out", query_columns="auto")
    found = short_queries(Shards(tmp_path / "out", "train"), range(12), 3)
    assert (found[0], found[7]) == (["blue", "Milk"], ["red", "Juice"])


def test_stored_queries_open_whole():
    assert Shards(FIXTURES / "queries/1", "train").column_queries()[:2] == [["Milk"], ["Juice"]]


def test_average_precision():
    assert _average_precision(torch.tensor([0.9, 0.8, 0.7, 0.1]), [0, 2]) == pytest.approx(5 / 6)
    assert _average_precision(torch.ones(4), [1]) == 0.25


def test_they_are_learnt_alike_in_any_micro_batches(corpus, hub, tmp_path):
    def curves(**settings):
        settings = {f"train.{key}": value for key, value in settings.items()}
        settings |= {"optimizer.lr": 0.03, "train.steps": 12, "model.contrastive.dropout": 0.0}
        return trained(corpus, config_for(hub, overrides=settings), tmp_path)[1]

    whole, parts = curves(), curves(micro_batch_size=3)
    losses = [[*found["train/loss_short_queries"].values()] for found in (whole, parts)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert sum(losses[0][-3:]) < sum(losses[0][:3])


def test_a_model_that_loses_on_them_is_not_promoted():
    task, config = RetrievalTask(short_queries=True), PromotionConfig()
    ours, theirs = {"mean_recall": 0.6, "short_map": 0.56}, {"mean_recall": 0.5, "short_map": 0.7}
    start = {f"{name}_start": value for name, value in theirs.items()}
    gates = [
        *against_start(config, "search", task, ours | start),
        *judge(
            config, {"search": task.metrics}, {"search": ours}, {"search": theirs}, True, ["search"]
        ),
    ]
    assert [gate.gate for gate in gates if not gate.passed] == [
        "eval/search/short_map_start",
        "eval/search/short_map",
    ]
