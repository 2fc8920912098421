"""`capsight index`, and searches in what it makes."""

import shutil

import numpy as np
import pytest

from capsight.api.session import Session
from capsight.errors import CapsightError
from capsight.search import index
from capsight.search.index_reader import Index
from capsight.utils.vectors import unit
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
            Session.here().search(model, item, top=50, copies=True, cache="cache", **query)
            for item in ("index", images)
        )
        assert dict(found) == pytest.approx(dict(wanted), abs=1e-5)
        assert [item.score for item in found] == sorted(
            (item.score for item in found), reverse=True
        )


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


FACTS = {"model": "m", "source": "s", "root": ""}


def rows_of(vectors, numbers):
    return [{"image": str(n), "stamp": "", "embedding": vectors[n]} for n in numbers]


@pytest.fixture(scope="module")
def bursts(tmp_path_factory):
    """Groups of 20 similar shots, in a narrow cone. Texts lie far outside it, as SigLIP's do."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("bursts")
    centre, scenes = random.normal(size=48), random.normal(size=(430, 48))
    shots = np.repeat(scenes, 20, axis=0) + 0.25 * random.normal(size=(8600, 48))
    vectors = unit((centre + shots).astype(np.float32))
    texts = unit((random.normal(size=(160, 48)) - centre / 2).astype(np.float32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "APPROXIMATE_FROM", 1000)
        for numbers in (range(7800), range(7800, 8000)):
            store = index.IndexStore(folder, "digest", 48)
            store.add(rows_of(vectors, numbers))
            store.finish(FACTS, print, lambda: texts[:100])
    return folder, vectors[:8000], {"images": vectors[8000::10], "texts": texts[100:]}


def nearest(opened, query, top, kind="images", exact=False, among=None):
    among = np.ones(len(opened), bool) if among is None else among
    return opened.names.take(opened.nearest(query, top, among, kind, exact)[0]).to_pylist()


@pytest.mark.parametrize("kind", ["images", "texts"])
def test_a_clustered_index_finds_the_nearest_of_unseen_queries(bursts, kind):
    folder, vectors, queries = bursts
    opened, shares = Index(folder, "digest"), []
    for query in queries[kind]:
        wanted = set(map(str, np.argsort(-vectors @ query)[:10]))
        assert set(nearest(opened, query, 10, kind, exact=True)) == wanted
        shares.append(len(wanted & set(nearest(opened, query, 10, kind))) / 10)
    assert np.mean(shares) >= 0.95
    assert opened._probes(kind, 10)  # It is no scan.
    opened.load_vectors()
    assert set(nearest(opened, query, 10, kind)) == wanted


@pytest.mark.parametrize(("top", "count"), [(30, 30), (3000, 3000), (10**12, 8000)])
def test_a_large_top_is_filled(bursts, top, count):
    folder, _, queries = bursts
    assert len(set(nearest(Index(folder, "digest"), queries["images"][0], top))) == count


@pytest.mark.parametrize("every", [2, 3, 500])
def test_a_filter_on_a_clustered_index_still_fills_the_page(bursts, every):
    folder, vectors, queries = bursts
    opened, shares = Index(folder, "digest"), []
    among = np.array(opened.names.to_pylist(), int) % every == 0
    for query in queries["texts"][:20]:
        wanted = set(map(str, every * np.argsort(-vectors[::every] @ query)[:10]))
        found = nearest(opened, query, 10, "texts", among=among)
        assert [int(name) % every for name in found] == [0] * 10
        shares.append(len(wanted & set(found)) / 10)
    assert np.mean(shares) >= 0.95


def test_updates_leave_no_second_copy_and_an_open_search_goes_on(tmp_path):
    vectors = unit(np.random.default_rng(0).normal(size=(2400, 256)).astype(np.float32))
    opened = None
    for numbers in (range(2000), *([n] for n in range(2000, 2004)), range(2004, 2400)):
        store = index.IndexStore(tmp_path, "digest", 256)
        store.add(rows_of(vectors, numbers))
        store.finish(FACTS, print, lambda: None)
        size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
        assert size < 1.2 * vectors[: numbers[-1]].nbytes
        opened = opened or Index(tmp_path, "digest")
        assert nearest(opened, vectors[7], 1) == ["7"]


@pytest.mark.parametrize("part", ["*.lance/data/*", "*.lance/_versions/*.manifest", "index.json"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_damaged_index_is_named(models, images, tmp_path, part, is_deleted):
    Session.here().index(models[0], images, "index")
    for path in (tmp_path / "index").glob(part):
        path.unlink() if is_deleted else path.write_bytes(b'{"format_version": 2, "table": "a"}')
    with pytest.raises(CapsightError, match="Delete the folder"):
        Session.here().search(models[0], "index", text="a ring")
    with pytest.raises(CapsightError, match=r"Delete the folder|holds other files"):
        Session.here().index(models[0], images, "index")


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_an_index_goes_along_with_its_images(models, images, tmp_path, carry):
    Session.here().index(models[0], images, "index")
    (new := tmp_path / "new").mkdir()
    for name in ("images", "index"):
        carry(name, new / name)
    found = Session.here().search(models[0], new / "index", text="a ring")
    assert {match.image for match in found} == set(map(str, new.glob("images/*.png")))
    assert Session.here().index(models[0], new / "images", new / "index").unchanged == 10
