"""The two-sample test, and `capsight monitor` on a bundle."""

import json
from itertools import combinations, product

import numpy as np
import pytest

import capsight
from capsight.cli.main import main
from capsight.evaluation.reference import reference_features
from capsight.prediction import drift
from support import context, prepare_from, write_image


def test_the_statistic_is_the_unbiased_mmd():
    rows = np.random.default_rng(0).normal(size=(25, 4)).astype(np.float32)
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    width = np.median([1 - a @ b for a, b in combinations(unit, 2)])
    pairs = (combinations(unit[:15], 2), combinations(unit[15:], 2), product(unit[:15], unit[15:]))
    old, new, across = (np.mean([np.exp((a @ b - 1) / width) for a, b in pair]) for pair in pairs)
    assert drift.two_sample_test(rows[:15], rows[15:]).mmd == pytest.approx(
        old + new - 2 * across, abs=1e-6
    )


def test_p_values_are_uniform_without_drift_and_small_with_it():
    random = np.random.default_rng(0)

    def p_value(shifted):
        rows = random.normal(size=(100, 8)).astype(np.float32)
        rows[:shifted, 0] += 4
        return drift.two_sample_test(rows[40:], rows[:40]).p_value

    quartiles = np.quantile([p_value(0) for _ in range(60)], [0.25, 0.5, 0.75])
    np.testing.assert_allclose(quartiles, [0.25, 0.5, 0.75], atol=0.15)
    assert p_value(30) == drift.SMALLEST_P_VALUE


def test_the_command_tells_strange_images_from_familiar_ones(corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus.train()[0].save(tmp_path / "model")
    scenes = corpus.folder / "captioned"

    def monitor(source, *flags):
        status = main(["monitor", "model", str(source), "--json", *flags])
        said = capsys.readouterr()
        return json.loads(said.out) if status == 0 else said.err

    reference = ("--reference", str(scenes / "train"))
    assert monitor(scenes / "val", *reference)["drifted"] is False
    for shade in range(12):
        write_image(tmp_path / f"new/<b>{shade}.png", (255, 255 - shade, 255))
    (tmp_path / "new/known.png").write_bytes((scenes / "train/000000.png").read_bytes())
    found = monitor("new", *reference)
    assert (found["drifted"], found["tested"], found["least_familiar"][-1]["image"]) == (
        True,
        13,
        "known.png",
    )
    page = (tmp_path / "drift.html").read_text()
    assert (page.count("<img"), "&lt;b&gt;0.png" in page) == (13, True)

    assert "no reference sample" in monitor("new")
    assert "the test needs 10" in monitor("new/known.png", *reference)
    assert "alpha cannot be" in monitor("new", "--alpha", "5")


def test_the_reference_is_what_the_same_files_give_when_they_are_monitored(
    corpus, shared_data, tmp_path
):
    prepare_from(shared_data / "coco", tmp_path / "prepared")
    (bundle := corpus.train()[0]).save(tmp_path / "model")
    reference = reference_features(bundle, tmp_path / "prepared", context(tmp_path / "cache"))
    files = capsight.load(tmp_path / "model").embed(shared_data / "coco")
    assert len(reference) >= 50
    assert np.abs(reference[:, None] - files).max(axis=2).min(axis=1).max() < 1e-4
