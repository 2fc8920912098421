"""What `capsight audit` finds."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from sklearn.metrics import roc_auc_score

from capsight.cli.main import main
from capsight.data.audit import neighbours
from capsight.data.audit.doubtful_captions import score_captions
from capsight.data.audit.neighbours import NeighbourIndex
from capsight.data.audit.similar_shots import same_scene
from capsight.utils.vectors import unit
from pictures import EDITS, catalogue_row, picture, write_catalogue


@pytest.fixture
def audit(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(rows):
        table = write_catalogue(tmp_path / "data", rows)
        (table.parent / "broken.jpg").write_text("not an image")
        assert main(["audit", str(table), "--json", "--set", "data.find_similar=false"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_each_kind_of_finding_is_listed_by_id_and_shown(audit, tmp_path):
    changed = {
        1: {"picture": EDITS["cropped"](picture(0)), "split": "val"},
        2: {"picture": Image.new("RGB", (128, 128), "white")},
        3: {"picture": picture(3).filter(ImageFilter.GaussianBlur(4)), "id": "<b>p3"},
        4: {"picture": picture(4, side=14)},
        5: {"image": "broken.jpg"},
        7: {"patient": "n6", "split": "val"},
    }
    usual = {n: {"id": f"p{n}", "patient": f"n{n}", "split": "train"} for n in range(12)}
    found = audit([catalogue_row(n, **cells | changed.get(n, {})) for n, cells in usual.items()])
    assert found["duplicates"] == [["p0", "p1"]]
    assert [(leak["id"], leak["kind"], leak["other_id"]) for leak in found["leaks"]] == [
        ("p1", "copy", "p0"),
        ("p7", "same group", "p6"),
    ]
    reasons = {row["id"]: row["reason"] for row in found["unusable"]}
    assert "not an image" in reasons.pop("p5")
    assert reasons == {"p2": "blank", "<b>p3": "blurred", "p4": "tiny"}
    page = (tmp_path / "audit.html").read_text()
    assert (page.count("<img"), "&lt;b&gt;p3" in page, "<b>p3" in page) == (9, True, False)


def test_products_in_one_packaging_are_no_copies(audit):
    def product(colour):
        draw = ImageDraw.Draw(image := Image.new("RGB", (200, 200), "white"))
        draw.rectangle((60, 20, 140, 180), "navy")
        draw.ellipse((80, 90, 120, 130), colour)
        return image

    shots = [*map(product, ("red", "yellow", "green", "white")), EDITS["halved"](product("red"))]
    found = audit([catalogue_row(n, picture=shot) for n, shot in enumerate(shots)])
    assert found["duplicates"] == [["0.jpg", "4.jpg"]]


def test_copies_planted_among_photographs_are_found(audit, shared_data):
    files = sorted((shared_data / "flickr8k/images").iterdir())[:200]
    photographs, edits = [Image.open(path) for path in files], list(EDITS.values()) * 10
    photographs += [edit(image) for edit, image in zip(edits, photographs, strict=False)]
    found = audit([catalogue_row(n, picture=image) for n, image in enumerate(photographs)])
    planted = [[f"{n}.jpg", f"{200 + n}.jpg"] for n in range(50)]
    assert len(found["duplicates"]) >= 48
    assert all(pair in planted for pair in found["duplicates"])


def test_the_index_of_a_large_set_finds_near_copies(monkeypatch):
    monkeypatch.setattr(neighbours, "_ONE_CELL", 100)
    vectors, noise = np.random.default_rng(0).normal(size=(2, 2000, 24))
    index = NeighbourIndex(unit(vectors))
    assert len(index.cells()) > 40
    assert (index.nearest(unit(vectors + 0.2 * noise), 2)[0][:, 0] == range(2000)).mean() > 0.99


@pytest.mark.parametrize(
    "words", [[f"thing{n}" for n in range(20)], list("猫犬鳥魚花木山川海空車船家橋道雨雪風火石")]
)
def test_swapped_captions_score_worst_out_of_fold(words):
    random, rows = np.random.default_rng(0), np.arange(600)
    kinds = random.integers(20, size=600)
    features = random.normal(size=(20, 48))[kinds] + 0.5 * random.normal(size=(600, 48))
    texts = [
        f"a {words[kind]}" for kind in np.where(rows < 30, (kinds + 1 + rows % 19) % 20, kinds)
    ]
    doubt, is_doubtful = score_captions(features, texts, rows, rows)
    assert roc_auc_score(rows < 30, doubt) > 0.99
    assert is_doubtful[:30].sum() >= 24 >= 3 * is_doubtful[30:].sum()


def test_features_that_say_nothing_doubt_no_caption():
    """A model that had seen the captions would fit them all."""
    random, rows = np.random.default_rng(0), np.arange(200)
    doubt, is_doubtful = score_captions(
        random.normal(size=(200, 300)), [f"w{n % 50}" for n in rows], rows, rows
    )
    assert (doubt.mean(), is_doubtful.any()) == (pytest.approx(1, abs=0.05), False)


def test_only_a_held_out_shot_of_the_same_scene_is_a_leak():
    features, noise = np.random.default_rng(0).normal(size=(2, 40, 200))
    features[30:32] = features[[4, 9]] + [[0.2], [0.7]] * noise[:2]
    assert same_scene(features, np.arange(40) >= 30) == {30: 4}
