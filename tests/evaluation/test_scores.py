import random

import pytest
import torch
from pycocoevalcap.cider.cider import Cider
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from capsight.config.schema import RuntimeConfig
from capsight.evaluation.captions import Prediction
from capsight.evaluation.cider import cider_d, scoring_words
from capsight.evaluation.probe import Labelled, LinearClassifier, choose_l2, evaluate_probe
from capsight.evaluation.samples import write_samples
from capsight.training.image_pass import ImagePass


@pytest.mark.parametrize("seed", range(5))
def test_cider_equals_the_coco_servers(seed):
    dice = random.Random(seed)

    def text(shortest):
        return dice.choices("abcdefg", k=dice.randint(shortest, 14))

    candidates = [text(0) for _ in range(30)]
    references = [[text(1) for _ in range(dice.randint(1, 5))] for _ in range(30)]
    expected, _ = Cider().compute_score(
        {i: [" ".join(words) for words in texts] for i, texts in enumerate(references)},
        {i: [" ".join(words)] for i, words in enumerate(candidates)},
    )
    assert cider_d(candidates, references) == pytest.approx(expected, abs=1e-9)


def test_punctuation_is_not_scored():
    assert scoring_words('A "tri-colored" dog , running.') == ["a", "tri-colored", "dog", "running"]


def blobs(count, seed):
    centres = torch.randn(4, 30, generator=torch.Generator().manual_seed(0)) * 0.3
    labels = torch.arange(count) * 4 // count
    noise = torch.randn(count, 30, generator=torch.Generator().manual_seed(seed))
    return Labelled((centres[labels] + noise) * torch.logspace(-2, 2, 30), labels)


@pytest.mark.parametrize("l2", [1.0, 0.001])
def test_the_probe_agrees_with_scikit_learn(l2):
    train, test = blobs(200, 1), blobs(1000, 2)
    theirs = make_pipeline(StandardScaler(), LogisticRegression(C=1 / (l2 * 200), max_iter=999))
    predicted = torch.from_numpy(theirs.fit(*map(torch.Tensor.numpy, train)).predict(test.features))
    assert LinearClassifier(train, 4).fit(l2).accuracy(Labelled(test.features, predicted)) > 0.99


def test_the_probe_converges_on_strongly_correlated_features():
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(3000, 100, generator=generator)
    labels = (hidden[:, -4:] + 0.5 * torch.randn(3000, 4, generator=generator)).argmax(dim=1)
    rotation = torch.linalg.qr(torch.randn(100, 100, generator=generator))[0]
    data = Labelled(hidden * torch.logspace(0, -3, 100) @ rotation, labels)
    exact = LogisticRegression(C=1 / (1e-8 * 3000), solver="newton-cholesky", tol=1e-10)
    features = data.features.double().numpy()
    predicted = (
        make_pipeline(StandardScaler(), exact).fit(features, labels.numpy()).predict(features)
    )
    agreement = Labelled(data.features, torch.from_numpy(predicted))
    assert LinearClassifier(data, 4).fit(1e-8).accuracy(agreement) > 0.98


def test_the_penalty_is_chosen_by_held_out_accuracy():
    generator = torch.Generator().manual_seed(0)
    labels = (torch.arange(400) >= 300).long()
    features = labels[:, None] * 4 + torch.randn(400, 2, generator=generator)
    assert choose_l2(Labelled(features, labels), 2, [1000.0, 0.01]) == 0.01


def test_the_untrained_baseline_is_the_starting_backbone(corpus):
    bundle, source = corpus.bundle(), corpus.folder / "classes"
    image_pass = ImagePass(bundle.preprocessing, RuntimeConfig(), torch.device("cpu"))
    before = evaluate_probe(bundle, source, [0.01], image_pass, print)
    assert before["top1"] == before["top1_untrained"]
    bundle.network.backbone.conv1.weight.data.zero_()
    after = evaluate_probe(bundle, source, [0.01], image_pass, print)
    assert (after["top1"], after["top1_untrained"]) == (0.2, before["top1"])


def test_users_text_stays_text_on_the_samples_page(corpus, tmp_path):
    markup = '"><script>alert(1)</script>'
    write_samples([Prediction(markup, markup, [markup])], corpus.shards("val"), tmp_path)
    page = (tmp_path / "samples.html").read_text()
    assert "<script>" not in page
    assert page.count("&#34;&gt;&lt;script&gt;") == 3
