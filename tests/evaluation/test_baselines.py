"""What a guess that ignores the image scores, and that a first champion must do better."""

import pytest

from capsight.config.metrics import Metric
from capsight.evaluation.evaluator import Baseline
from capsight.evaluation.factory import build_task
from capsight.release.gates import against_baseline
from support import context, evaluated, prepare_from, tiny_config, validation_loss, write_image
from tiny_models import config_for, started


def baseline(bundle, kind, data, folder):
    task = tiny_config({"evaluate.a": {"kind": kind, "data": str(data)}}).evaluate["a"]
    return build_task(task, context(folder / "cache")).baseline(bundle).score


def captioned(folder, train, val):
    rows = [(text, "train") for text in train] + [(text, "val") for text in val]
    for n in range(len(rows)):
        write_image(folder / f"{n}.png", (n % 256, n // 256, 0))
    lines = (f"{n}.png,{text},{split}\n" for n, (text, split) in enumerate(rows))
    (folder / "a.csv").write_text("".join(["image,caption,split\n", *lines]))
    prepare_from(folder / "a.csv", folder / "prepared")
    return folder / "prepared"


def test_one_caption_for_every_image(corpus, tmp_path):
    red, blue = "one small red circle", "two large blue squares"
    data = captioned(tmp_path, [blue, blue, red], [red, red, red, blue])
    # It is right, for a CIDEr-D of 10, on three images of four.
    assert baseline(corpus.bundle(), "captions", data, tmp_path) == pytest.approx(7.5)


def test_chance_in_retrieval_which_by_default_is_among_all_images(corpus, hub, tmp_path):
    bundle = started(corpus, config_for(hub))
    data = captioned(tmp_path, ["a ring"], [f"square {n}" for n in range(200)])
    assert baseline(bundle, "retrieval", data, tmp_path) == pytest.approx((1 + 5 + 10) / 3 / 200)
    assert evaluated(bundle, {"kind": "retrieval", "data": data}, tmp_path)["images"] == 200


@pytest.mark.parametrize("kind", ["linear_probe", "knn", "finetune", "zero_shot", "classification"])
def test_the_commonest_class(corpus, tmp_path, kind):
    assert baseline(corpus.bundle(), kind, corpus.folder / "classes", tmp_path) == 0.2


def test_a_model_that_writes_no_captions_is_set_beside_its_untrained_self(corpus, tmp_path):
    bundle, data = corpus.train({"model.objective": "masked_lm"})[0], corpus.folder / "prepared"
    untrained = validation_loss(corpus.bundle(tiny_config({"model.objective": "masked_lm"})), data)
    assert baseline(bundle, "captions", data, tmp_path) == pytest.approx(untrained)


@pytest.mark.parametrize(
    ("better", "scores", "passes"),
    [
        ("higher", {"a": 0.6, "a_low": 0.51}, True),
        ("higher", {"a": 0.6, "a_low": 0.4}, False),
        ("higher", {"a": 0.5}, False),
        ("higher", {"a": float("nan")}, False),
        ("lower", {"a": 0.4}, True),
        ("lower", {"a": 0.4, "a_high": 0.6}, False),
    ],
)
def test_the_whole_interval_must_beat_it(better, scores, passes):
    assert (
        against_baseline("t", "a", Metric("a", better), scores, Baseline("", 0.5)).passed == passes
    )
