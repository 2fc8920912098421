"""Frozen towers in low precision, and the one feature cache."""

import json
import shutil
import sys

import numpy as np
import pytest

import capsight
from capsight.api.session import Session
from capsight.inference.bundle import Bundle
from capsight.inference.encoders import BackboneEncoder
from capsight.inference.frozen import runner
from capsight.inference.frozen.precisions import VARIABLE, cpu_kind
from capsight.inference.predictor import PredictionRequest, Predictor
from capsight.models.deferred import DeferredTower
from pictures import picture
from support import FIXTURES, sh
from tiny_models import config_for, started

needs_avx2 = pytest.mark.skipif(not cpu_kind(), reason="int8 needs AVX2")


@pytest.fixture(scope="module")
def model(corpus, hub, tmp_path_factory):
    started(corpus, config_for(hub)).save(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CAPSIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def embedded(monkeypatch):
    """The sizes of the batches that go through a backbone."""
    sizes, plain = [], BackboneEncoder.__call__
    monkeypatch.setattr(
        BackboneEncoder, "__call__", lambda self, x: sizes.append(len(x)) or plain(self, x)
    )
    return sizes


def embeddings(model, images):
    predictor = Predictor(Session(None).identify(model).bundle, "cpu")
    rows = predictor.rows(images, PredictionRequest())
    return np.stack([row["embedding"] for row in rows]), predictor.encoder


@needs_avx2
def test_the_blocks_before_the_trained_ones_run_in_int8(corpus, hub, tmp_path, monkeypatch):
    bundle = started(corpus, config_for(hub, overrides={"model.backbone.trained_blocks": 1}))
    bundle.save(model := tmp_path / "model")
    exact, _ = embeddings(model, corpus.val_images())
    monkeypatch.setenv(VARIABLE, "int8")
    low, encoder = embeddings(model, corpus.val_images())
    assert 0.99 < (low * exact).sum(axis=1).min() < 1 - 1e-7
    assert (encoder.is_in_low_precision, "on 8 inputs" in str(encoder.stem)) == (True, True)


@needs_avx2
def test_int8_agrees_with_fp32_is_recorded_and_is_converted_once(model, corpus, cache, monkeypatch):
    images, texts = corpus.val_images(), ["a red circle", "a blue square"]
    exact, exact_encoder = embeddings(model, images)
    exact_texts = capsight.load(model).embed_text(texts)
    monkeypatch.setenv(VARIABLE, "int8")
    low, encoder = embeddings(model, images)
    assert 0.99 < (low * exact).sum(axis=1).min() < 1 - 1e-7
    assert (capsight.load(model).embed_text(texts) * exact_texts).sum(axis=1).min() > 0.99
    assert (str(exact_encoder), str(encoder).partition(";")[0]) == ("fp32", f"int8 on {cpu_kind()}")
    assert "on 8 inputs" in str(encoder)

    monkeypatch.setattr(DeferredTower, "loaded", None)  # Nothing needs torch's weights any more.
    np.testing.assert_allclose(embeddings(model, images[::-1])[0][::-1], low, atol=1e-6)
    monkeypatch.undo()
    monkeypatch.setenv("CAPSIGHT_CACHE", str(cache))
    monkeypatch.setenv(VARIABLE, "int8")
    for blob in cache.glob("towers/*/*.blob"):
        blob.write_bytes(blob.read_bytes()[:-99] + bytes(range(99)))
    np.testing.assert_allclose(embeddings(model, images)[0], low, atol=1e-6)


@needs_avx2
def test_a_precision_that_fails_its_check_gives_way_and_leaves_no_features(
    model, corpus, monkeypatch, embedded
):
    exact, _ = embeddings(model, images := corpus.val_images())
    monkeypatch.setenv(VARIABLE, "int8")
    monkeypatch.setattr(runner, "LEAST_COSINE", 1.1)
    said = []
    Session(None, said.append).index(model, images[0].parent, "first")
    assert "The image tower does not run in int8 here: its cosine" in " ".join(said)
    embedded.clear()
    monkeypatch.setenv(VARIABLE, "fp32")
    (match,) = Session(None).search(model, images[0].parent, like=str(images[0]), top=1)
    assert match.score == pytest.approx(np.sort(exact @ exact[0])[-2], abs=1e-5)
    assert embedded == []


@needs_avx2
def test_converting_reports_to_nobody_and_leaves_nothing_at_home(model, corpus, tmp_path):
    code = (
        "import sys, capsight\n"
        "sys.addaudithook(lambda name, _: name.startswith('socket.getaddr') and print('sent'))\n"
        "print(len(capsight.load(sys.argv[1]).embed(sys.argv[2])))"
    )
    (home := tmp_path / "home").mkdir()
    unset = ("-uOPENVINO_TELEMETRY_OPTOUT", "-uDO_NOT_TRACK", "-uCI")
    command = ("env", *unset, sys.executable, "-c", code, model, corpus.val_images()[0])
    done = sh(*command, cwd=tmp_path, env={VARIABLE: "int8", "HOME": str(home)})
    assert (done.stdout, "to int8" in done.stderr) == ("1\n", True)
    assert list(home.rglob("*intel*")) == []


def test_a_deferred_tower_tokenizes_as_transformers_does(model):
    texts = ["a red circle", "Unknown wörds", "a ring " * 20]
    ours, theirs = (Bundle.load(model, defer).network.text_tower for defer in (True, False))
    assert (ours.lengths(texts), bool(ours._backend)) == (theirs.lengths(texts), True)
    assert (
        ours.tokenized(texts)["input_ids"].tolist() == theirs.tokenized(texts)["input_ids"].tolist()
    )


def test_adding_20_images_embeds_20_and_another_head_embeds_none(
    model, corpus, hub, tmp_path, embedded
):
    photos = shutil.copytree(corpus.folder / "captioned/val", tmp_path / "photos")
    Session(None).predict(model, photos, "rows")
    for number in range(20):
        picture(number).save(photos / f"new{number}.png")
    Session(None).index(model, photos, "index")
    assert sum(embedded) == 10 + 20
    other = started(corpus, config_for(hub))
    other.network.contrastive.image.linear.bias.data += 1
    other.save(tmp_path / "other")
    moved = shutil.copytree(photos, tmp_path / "elsewhere")
    for name in (tmp_path / "other", f"hf:{hub / 'siglip'}"):
        found = Session(None).search(name, moved, text="a ring", top=1)
    assert sum(embedded) == 30
    assert found[0].score == pytest.approx(
        capsight.load(model).similarity(moved, "a ring").max(), abs=1e-5
    )


def test_stored_checks_and_facts_open_whole(cache, monkeypatch):
    shutil.copytree(FIXTURES / "towers/1", cache)
    (memo,) = cache.glob("tower_facts/*-32.json")
    monkeypatch.setattr(DeferredTower, "loaded", None)
    bundle = Session(None).identify(FIXTURES / "formats_with_towers/6/bundle").bundle
    assert bundle.network.pooled_size == json.loads(memo.read_text())["width"] == 16

    stored = runner.TowerRunner(
        "tower", "any", bundle.network.contrastive.log_scale.device, [], print
    )
    shutil.copytree(cache / "checks", stored._folder)
    again = runner.TowerRunner("tower", "any", stored._device, ["int8", "bf16"], print)
    assert (again.precision, again.inputs_to_check(5)) == ("bf16", 0)


SIGNAL_AFTER_TWO_TOWERS = """
import signal, torch
from capsight.inference.frozen.openvino_graph import OpenVinoGraph
first = OpenVinoGraph.converted(torch.nn.Linear(4, 4), torch.ones(1, 4), "bf16")
second = OpenVinoGraph.from_bytes(first.as_bytes())
del first, second
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGTERM)
"""


@needs_avx2
def test_a_signal_is_handled_after_converted_towers_are_freed(tmp_path):
    assert sh(sys.executable, "-c", SIGNAL_AFTER_TWO_TOWERS, cwd=tmp_path).stdout == "handled\n"
