"""`capsight index`, and searches in what it makes."""

import shutil

import numpy as np
import pytest

from capsight.api.session import Session
from capsight.errors import CapsightError
from capsight.prediction import index
from support import write_image
from tiny_models import config_for, started


@pytest.fixture(scope="module")
def models(corpus, hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("siglip", "clip"):
        started(corpus, config_for(hub, name)).save(folder / name)
    return folder / "siglip", folder / "clip"


@pytest.fixture
def images(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(corpus.folder / "captioned/val", tmp_path / "images")


def assert_answers_as_the_folder(model, images):
    for query in ({"text": "a red circle"}, {"image": images / "000002.png"}):
        found, wanted = (
            Session.here().search(model, own, top=50, cache="cache", **query)
            for own in ("index", images)
        )
        assert dict(found) == pytest.approx(dict(wanted), abs=1e-5)
        assert [own.score for own in found] == sorted((own.score for own in found), reverse=True)


def test_it_follows_additions_changes_and_deletions(models, images):
    session, odd = Session.here(), images / "it's') OR 1=1 --.png"
    write_image(odd)
    assert session.index(models[0], images, "index").predicted == 11
    assert_answers_as_the_folder(models[0], images)
    odd.unlink()
    for name in ("000001.png", "new.png"):
        write_image(images / name, "blue")
    done = session.index(models[0], images, "index")
    assert (done.predicted, done.unchanged, done.removed) == (2, 9, 1)
    assert_answers_as_the_folder(models[0], images)


def test_it_refuses_another_models_queries_until_that_model_has_made_it_anew(
    models, images, tmp_path
):
    Session.here().index(models[0], images, "index")
    with pytest.raises(CapsightError, match=r"was made by .*siglip"):
        Session.here().search(models[1], "index", text="a ring")
    assert Session.here().index(models[1], images, "index").predicted == 10
    assert_answers_as_the_folder(models[1], images)
    assert len(list((tmp_path / "index").glob("*.lance"))) == 1


def test_a_wrong_source_deletes_nothing(models, images, corpus):
    Session.here().index(models[0], images, "index")
    with pytest.raises(CapsightError, match="is the index of"):
        Session.here().index(models[0], corpus.folder / "captioned/train", "index")
    shutil.rmtree(images)
    images.mkdir()
    with pytest.raises(CapsightError):
        Session.here().index(models[0], images, "index")
    assert len(Session.here().search(models[0], "index", text="a ring", html="page.html")) == 10


def test_a_clustered_index_finds_the_nearest_and_what_is_added_later(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "APPROXIMATE_FROM", 1000)
    random = np.random.default_rng(0)
    vectors = random.normal(size=(40, 32))[random.integers(40, size=5050)] + random.normal(
        size=(5050, 32)
    )
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    for numbers in (range(4000), range(4000, 5000)):
        store = index.IndexStore(tmp_path, "digest", 32)
        store.add([{"image": str(n), "stamp": "", "embedding": vectors[n]} for n in numbers])
        store.finish({"model": "m", "source": "s", "root": ""}, print)
    opened, shares = index.Index(tmp_path, "digest"), []
    for query in vectors[5000:]:
        wanted = list(map(str, np.argsort(-vectors[:5000] @ query)[:10]))
        assert [name for name, _ in opened.nearest(query, 10, exact=True)] == wanted
        shares.append(len(set(wanted) & set(dict(opened.nearest(query, 10)))) / 10)
    assert np.mean(shares) >= 0.95
    assert list(tmp_path.glob("*.lance/_indices/*"))
