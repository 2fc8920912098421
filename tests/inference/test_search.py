"""`capsight search` and `classify`, and the same from Python."""

import json
import shutil

import numpy as np
import pytest

import capsight
from capsight.cli.main import main
from tiny_models import TEXT_LIMIT, config_for, started


@pytest.fixture(scope="module")
def models(hub, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for text_tower in ("paired", "own"):
        started(corpus, config_for(hub, "siglip", text_tower)).save(folder / text_tower)
    corpus.bundle().save(folder / "captioner")
    return folder


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CAPSIGHT_CACHE", str(tmp_path / "cache"))

    def run(*arguments, status=0):
        assert main([*map(str, arguments), "--json"]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out or "null"), printed.err

    return run


@pytest.mark.parametrize("name", ["paired", "own"])
def test_search_ranks_by_similarity_and_follows_the_folder(name, models, corpus, command, tmp_path):
    folder, text = (
        shutil.copytree(corpus.folder / "captioned/val", tmp_path / "photos"),
        "a <b>red circle",
    )
    model = capsight.load(models / name)
    for _ in range(2):
        images = sorted(folder.glob("*.png"))
        scores = model.similarity(images, [text, "a cross"])[:, 0]
        found, _ = command(
            "search", models / name, folder, "--text", text, "--top", 4, "--html", "a.html"
        )
        assert [item["score"] for item in found] == pytest.approx(
            sorted(scores)[::-1][:4], abs=1e-5
        )
        assert found[0]["image"] == str(images[scores.argmax()])
        shutil.copy(images[scores.argmin()], images[scores.argmax()])
    page = (tmp_path / "a.html").read_text()
    assert (page.count("<img"), "a &lt;b&gt;red circle" in page) == (4, True)


@pytest.mark.parametrize("name", ["paired", "captioner"])
def test_any_model_searches_by_image_and_counts_what_it_cannot_read(
    name, models, corpus, command, tmp_path
):
    folder = shutil.copytree(corpus.folder / "captioned/val", tmp_path / "photos")
    (folder / "cut.jpg").write_bytes(b"no image")
    found, said = command(
        "search", models / name, folder, "--image", corpus.val_images()[3], "--top", 99
    )
    assert (len(found), found[0]) == (
        10,
        {
            "image": str(folder / "000003.png"),
            "score": pytest.approx(1, abs=1e-5),
            "id": None,
            "columns": {},
        },
    )
    assert "1 of 11 images could not be read" in said


def test_classify_takes_labels_as_people_type_them(models, corpus, command):
    images, labels = corpus.val_images()[:3], ["circle", "red, small", "cross"]
    found, _ = command(
        "classify", models / "paired", *images, "--labels", 'circle, "red, small",cross ,circle,'
    )
    assert [item["image"] for item in found] == list(map(str, images))
    assert [item["label"] for item in found] == capsight.load(models / "paired").classify(
        images, labels
    )
    for item in found:
        assert (list(item["scores"]), sum(item["scores"].values())) == (labels, pytest.approx(1))
        assert item["label"] == max(labels, key=item["scores"].get)


@pytest.mark.parametrize(("name", "limit"), [("paired", TEXT_LIMIT), ("own", 30)])
def test_long_texts_are_cut_and_counted(name, limit, models, corpus, command):
    model, long = capsight.load(models / name), "a red circle " * 20
    with pytest.warns(
        UserWarning, match=f"2 of 3 texts exceeded the model's limit of {limit} tokens"
    ):
        rows = model.embed_text([long, "a cross", long * 10**5])
    np.testing.assert_allclose(rows[0], rows[2], atol=1e-6)
    np.testing.assert_allclose(rows[1], model.embed_text("a cross")[0], atol=1e-6)
    assert (
        "warning: 1 of 1 texts"
        in command("search", models / name, corpus.val_images()[0], "--text", long)[1]
    )
    assert model.similarity([], ["a"]).shape == (0, 1)
    assert model.similarity(corpus.val_images(), []).shape == (10, 0)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("captioner", ["search", "--text", "a"], "trained by bicaptioning, so it cannot compare"),
        ("captioner", ["classify", "--labels", "a,b"], "--preset search"),
        ("paired", ["search", "--text", " "], "text 1 is empty"),
        ("paired", ["search", "--text", "a", "--top", "0"], "top cannot be 0"),
        ("paired", ["search", "--image", "nowhere.png"], "nowhere.png: No such file"),
        ("paired", ["classify", "--labels", "a,a"], "two or more labels"),
        (
            "paired",
            ["classify", "--labels", "a,b", "--template", "a photo"],
            "no place for the label",
        ),
        ("paired", ["caption"], "writes no captions"),
    ],
)
def test_a_mistake_is_explained(name, arguments, message, models, corpus, command):
    verb, *flags = arguments
    assert message in command(verb, models / name, corpus.val_images()[0], *flags, status=1)[1]
