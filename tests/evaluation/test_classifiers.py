import json

import numpy as np
import pytest
import torch
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from capsight.evaluation.metrics import classifiers
from capsight.evaluation.metrics.bootstrap import mean_with_interval, with_interval
from capsight.evaluation.metrics.classes import best_five, class_metrics
from capsight.evaluation.metrics.classifiers import Labelled
from capsight.evaluation.metrics.svm import average_precision


def blobs(count, seed):
    centres = torch.randn(4, 30, generator=torch.Generator().manual_seed(0)) * 0.3
    labels = torch.arange(count) * 4 // count
    noise = torch.randn(count, 30, generator=torch.Generator().manual_seed(seed))
    return Labelled((centres[labels] + noise) * torch.logspace(-2, 2, 30), labels)


def agreement(scores, model, train, queries):
    model.fit(train.features.double().numpy(), train.labels.numpy())
    return (scores.argmax(dim=1).numpy() == model.predict(queries.double().numpy())).mean()


def logistic(l2, count, **options):
    return make_pipeline(StandardScaler(), LogisticRegression(C=1 / (l2 * count), **options))


@pytest.mark.parametrize("l2", [1.0, 0.001])
def test_the_probe_agrees_with_scikit_learn(l2):
    train, queries = blobs(200, 1), blobs(1000, 2).features
    (scores,) = classifiers.by_l2(train, queries, [l2], 4)
    assert agreement(scores, logistic(l2, 200, max_iter=999), train, queries) > 0.99


def test_so_does_sgd_and_each_rate_is_a_head_of_its_own():
    train, queries = blobs(2000, 1), blobs(1000, 2).features
    slow, good = classifiers.by_rate(train, queries, [1e-6, 0.1], 4, epochs=30)
    assert agreement(good, logistic(1e-9, 2000), train, queries) > 0.99
    assert slow.abs().max() < 0.01 < good.abs().max()
    torch.testing.assert_close(classifiers.by_rate(train, queries, [0.1], 4, 30)[0], good)


def test_the_probe_converges_on_strongly_correlated_features():
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(3000, 100, generator=generator)
    labels = (hidden[:, -4:] + 0.5 * torch.randn(3000, 4, generator=generator)).argmax(dim=1)
    rotation = torch.linalg.qr(torch.randn(100, 100, generator=generator))[0]
    data = Labelled(hidden * torch.logspace(0, -3, 100) @ rotation, labels)
    exact = logistic(1e-8, 3000, solver="newton-cholesky", tol=1e-10)
    (scores,) = classifiers.by_l2(data, data.features, [1e-8], 4)
    assert agreement(scores, exact, data, data.features) > 0.98


def test_the_penalty_is_chosen_by_held_out_accuracy():
    labels = (torch.arange(400) >= 300).long()
    noise = torch.randn(400, 2, generator=torch.Generator().manual_seed(0))

    def score_all(train, queries, grid):
        assert (len(train.labels), len(queries)) == (320, 80)
        return classifiers.by_l2(train, queries, grid, 2)

    train = Labelled(labels[:, None] * 4 + noise, labels)
    assert classifiers.choose(train, [1000.0, 0.01], score_all) == 0.01


def test_knn_equals_scikit_learns():
    train, queries = blobs(300, 1), blobs(600, 2).features
    for k, scores in zip(
        (1, 20), classifiers.by_neighbours(train, queries, (1, 20), 4, 0.07), strict=True
    ):
        model = KNeighborsClassifier(k, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
        assert agreement(scores, model, train, queries) > 0.995


def test_shots_are_per_class_nested_and_differ_by_draw():
    train = Labelled(torch.arange(41)[:, None], torch.tensor([0] * 30 + [1] * 10 + [2]))
    two, four, other = (classifiers.few_shots(train, *pair) for pair in ((2, 0), (4, 0), (4, 1)))
    assert four.labels.bincount().tolist() == [4, 4, 1]
    rows = [set(few.features.flatten().tolist()) for few in (two, four, other)]
    assert rows[0] < rows[1] != rows[2]


@pytest.mark.parametrize("seed", range(5))
def test_average_precision_equals_scikit_learns_with_ties_and_weights(seed):
    random = np.random.default_rng(seed)
    truth, scores, weights = (
        random.random(60) < 0.3,
        random.integers(0, 9, 60),
        random.integers(0, 3, 60),
    )
    expected = average_precision_score(truth, scores, sample_weight=weights)
    assert average_precision(truth, scores.astype(float))(weights) == pytest.approx(expected)


def test_an_interval_of_accuracy_is_the_binomials():
    found = mean_with_interval("a", [1] * 700 + [0] * 300)
    low, high = np.array(binom.interval(0.95, 1000, 0.7)) / 1000
    assert found == pytest.approx({"a": 0.7, "a_low": low, "a_high": high}, abs=0.004)


def test_top_five_and_results_by_class(tmp_path):
    scores, labels = -torch.arange(7.0).repeat(4, 1), np.array([0, 0, 4, 5])
    metrics = class_metrics(best_five(scores), labels, ["$\\frac{", *"bcdefg"], tmp_path)
    assert [metrics[name] for name in ("top1", "top5", "mean_per_class")] == [0.5, 0.75, 1 / 3]
    first, second, *_ = json.loads((tmp_path / "per_class.json").read_text())
    assert first == {"class": "$\\frac{", "images": 2, "top1": 1, "precision": 0.5}
    assert (second["top1"], (tmp_path / "confusion.png").exists()) == (None, True)


def test_the_interval_of_many_rare_classes_holds_their_mean_precision():
    random = np.random.default_rng(0)
    each = [average_precision(np.arange(50) == n % 50, random.random(50)) for n in range(300)]

    def mean(weights):
        return np.nanmean([precision(weights) for precision in each])

    plain, moved = (with_interval("map", mean, 50, 40, is_biased) for is_biased in (False, True))
    assert moved["map_low"] < moved["map"] < moved["map_high"] < plain["map_high"]
