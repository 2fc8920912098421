from itertools import permutations

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from capsight.config.loading import resolve
from capsight.errors import CapsightError
from capsight.evaluation.evaluator import Step, Task
from capsight.evaluation.interpolation import inherited_weights, interpolate
from capsight.evaluation.metrics.recalls import RANKS, chance_of_hits, embedding_recalls
from capsight.inference.model import Model
from support import evaluated
from tiny_models import config_for, started


def test_without_ties_it_is_the_published_protocol():
    random, owners = torch.Generator().manual_seed(0), torch.arange(40).repeat_interleave(5)
    images = normalize(torch.randn(40, 6, generator=random))
    texts = normalize(images[owners] + 0.5 * torch.randn(200, 6, generator=random))
    scores = images @ texts.T
    ranks = {
        "image_to_text": [
            owners[row.argsort(descending=True)].tolist().index(n) for n, row in enumerate(scores)
        ],
        "text_to_image": [
            row.argsort(descending=True).tolist().index(n)
            for n, row in zip(owners, scores.T, strict=True)
        ],
    }
    expected = {
        f"{way}_r{k}": np.mean(np.array(value) < k) for way, value in ranks.items() for k in RANKS
    }
    found = embedding_recalls(images, texts, owners)
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["mean_recall"] == pytest.approx(np.mean(list(expected.values())))
    assert 0.2 < found["mean_recall_low"] < found["mean_recall"] < found["mean_recall_high"] < 0.9


def test_ties_count_as_the_mean_over_every_order():
    random = np.random.default_rng(0)
    for _ in range(10):
        scores, is_own = random.integers(2, size=7), np.arange(7) < random.integers(1, 3)
        firsts = [
            is_own[sorted(order, key=lambda n: -scores[n])].argmax()
            for order in permutations(range(7))
        ]
        found = chance_of_hits(torch.tensor(scores[None]).float(), torch.tensor(is_own[None]))
        assert found[0].tolist() == pytest.approx([np.mean(np.array(firsts) < k) for k in RANKS])


def test_a_model_that_tells_nothing_apart_scores_by_chance():
    found = embedding_recalls(
        torch.ones(20, 3), torch.ones(40, 3), torch.arange(20).repeat_interleave(2)
    )
    assert [found[f"text_to_image_r{k}"] for k in RANKS] == pytest.approx([0.05, 0.25, 0.5])
    assert found["image_to_text_r1"] == pytest.approx(0.05)


def test_zero_shot_is_classify_with_those_templates_and_names(hub, corpus, tmp_path):
    bundle, data = started(corpus, config_for(hub)), corpus.folder / "labelled"
    images = sorted(data.glob("test/*/*.png"))
    classes = sorted({image.parent.name for image in images})
    names, templates = (
        dict(zip(classes, ["red", "green", "blue", "small", "ring"], strict=True)),
        ["a {}", "{} ."],
    )
    labels = Model(bundle, "cpu").classify(images, names.values(), templates=templates)
    task = {"kind": "zero_shot", "data": data, "templates": templates, "class_names": names}
    found = evaluated(bundle, task, tmp_path)
    assert found["top1"] == np.mean(
        [names[value.parent.name] == label for value, label in zip(images, labels, strict=True)]
    )
    with pytest.raises(CapsightError, match=r"has no class circel\. Did you mean circle"):
        evaluated(bundle, task | {"class_names": {"circel": "a"}}, tmp_path)
    with pytest.raises(CapsightError, match="no place for the class"):
        evaluated(bundle, task | {"templates": ["a photo"]}, tmp_path)


class ByDistance(Task):
    """Its score is a function of how far the temperature has moved."""

    def __init__(self, name, score):
        self._name, self._score = name, score

    def steps(self, model):
        yield Step(None)

    def reduce(self, model, outputs, folder):
        return {self._name: self._score(model.network.contrastive.log_scale.item() - 3)}


@pytest.mark.parametrize(
    ("peak", "is_general", "kept"),
    [(0.7, False, 0.7), (2, False, 1), (-1, False, 0), (0.7, True, 0.4)],
)
def test_interpolation_takes_the_best_share_that_does_not_forget(
    peak, is_general, kept, hub, corpus
):
    general = {
        "kind": "zero_shot",
        "data": "x",
        "general_knowledge": is_general,
        "max_forgetting": 0.09,
    }
    overrides = {
        "evaluate.general": general,
        "model.backbone.lora_rank": 2,
        "train.checks.keep_best.metric": "check/retrieval/mean_recall",
    }
    config = config_for(hub, overrides=overrides)
    bundle = started(corpus, config)
    start = inherited_weights(bundle)
    for parameter in (
        parameter for parameter in bundle.network.parameters() if parameter.requires_grad
    ):
        parameter.data += 1
    moved = {name: value.clone() for name, value in bundle.merged().network.state_dict().items()}
    tasks = {"check/retrieval": ByDistance("mean_recall", lambda item: -abs(item - peak))}
    tasks["check/general"] = ByDistance("top1", lambda item: 0.9 - 0.1 * item)
    assert interpolate(bundle, start, tasks, config.train, print) == kept
    published = started(corpus, config).merged().network.state_dict()
    expected = {name: value.lerp(moved[name], kept) for name, value in published.items()}
    torch.testing.assert_close(bundle.merged().network.state_dict(), expected)


def test_a_general_task_is_a_check_for_as_long_as_it_is_marked(hub):
    task = {"kind": "zero_shot", "data": "x", "split": "test", "general_knowledge": True}
    config = resolve(
        config_for(hub, overrides={"evaluate.general": task}), {"evaluate.general.step_limit": 3}
    )
    assert config.train.checks.tasks["general"] == config.evaluate["general"].model_copy(
        update={"split": None}
    )
    for change in ({"evaluate.general": None}, {"evaluate.general.general_knowledge": False}):
        assert list(resolve(config, change).train.checks.tasks) == ["retrieval"]
