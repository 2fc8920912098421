"""`capsight predict`."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import capsight
from capsight.cli.main import main
from capsight.utils.files import folder_digest
from support import serving_folder, tiny_config, write_image
from tiny_models import config_for, started
from writers import write_tar


@pytest.fixture(scope="module")
def model(corpus, tmp_path_factory):
    corpus.bundle().save(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def images(corpus, tmp_path):
    (folder := tmp_path / "images").mkdir()
    for image in corpus.val_images():
        shutil.copy(image, folder)
    return folder


@pytest.fixture
def predict(model, tmp_path, capsys):
    """Gives the counts, and the rows in the order of their names."""

    def run(source, *flags, model=model, out="out"):
        status = main(
            ["predict", str(model), str(source), "--out", str(tmp_path / out), "--json", *flags]
        )
        said = capsys.readouterr()
        return (json.loads(said.out), rows_in(tmp_path / out)) if status == 0 else said.err

    return run


def rows_in(folder):
    return sorted(pq.read_table(folder).to_pylist(), key=lambda row: row["image"])


def embeddings(rows):
    return np.array([row["embedding"] for row in rows])


def test_rows_hold_what_the_model_gives_and_name_it(predict, model, images):
    _, rows = predict(
        images, "--caption", "--beam-size", "2", "--prompt", "a red", "--batch-size", "3"
    )
    loaded, paths = capsight.load(model), sorted(images.iterdir())
    assert [row["image"] for row in rows] == [path.name for path in paths]
    assert [row["caption"] for row in rows] == loaded.caption(paths, beam_size=2, prompt="a red")
    np.testing.assert_allclose(embeddings(rows), loaded.embed(paths), atol=1e-5)
    assert {(row["model_digest"], row["error"]) for row in rows} == {(folder_digest(model), None)}


def test_labels_come_from_texts_or_from_a_classifiers_own_classes(
    predict, corpus, hub, images, tmp_path
):
    from capsight.inference.bundle import Bundle

    paths, labels = sorted(images.iterdir()), ["red circle", "blue square", "ring"]
    started(corpus, config_for(hub)).save(tmp_path / "pair")
    _, rows = predict(images, "--labels", ",".join(labels), model=tmp_path / "pair")
    assert [row["label"] for row in rows] == capsight.load(tmp_path / "pair").classify(
        paths, labels
    )

    bundle = Bundle.untrained(tiny_config({"model.objective": "classification"}), None, labels)
    [*bundle.network.textual.parameters()][-1].data[2] = 50
    bundle.save(tmp_path / "classifier")
    _, rows = predict(images, "--label", model=tmp_path / "classifier", out="own")
    assert {(row["label"], round(row["score"], 3)) for row in rows} == {("ring", 1)}
    assert "not trained on classes" in predict(images, "--label", out="none")


def test_a_later_call_does_only_what_is_new_or_changed(predict, model, images):
    (images / "broken.jpg").write_bytes(b"not an image")
    first, rows = predict(images)
    assert (first["predicted"], first["failed"], rows[-1]["embedding"]) == (10, 1, None)
    assert "not an image" in rows[-1]["error"]
    again, same_rows = predict(images)
    assert (again["unchanged"], again["failed"], same_rows) == (10, 1, rows)

    for name in ("broken.jpg", "000003.png", "more/new.png"):
        write_image(images / name, "blue")
    counts, rows = predict(images)
    assert (counts["predicted"], counts["unchanged"], len(rows)) == (3, 9, 12)
    wanted = capsight.load(model).embed([images / row["image"] for row in rows])
    np.testing.assert_allclose(embeddings(rows), wanted, atol=1e-5)


KILLED = """
import os, signal, sys
from capsight.cli.main import main
from capsight.prediction import parquet_store, updating

updating.ROWS_AT_A_TIME, left, flush = 3, iter(range(int(sys.argv[1]))), parquet_store.flush_to_disk

def or_die(path):
    flush(path) if next(left, None) is not None else os.kill(os.getpid(), signal.SIGKILL)

parquet_store.flush_to_disk = or_die
main(sys.argv[2:])
"""


def test_a_kill_loses_no_row_and_repeats_none(predict, model, images, tmp_path):
    command = ["predict", model, images, "--out", tmp_path / "out", "--batch-size", "1"]
    for writes, left in (("2", 4), ("0", 3)):
        assert (
            subprocess.run([sys.executable, "-c", KILLED, writes, *command]).returncode
            == -signal.SIGKILL
        )
        counts, rows = predict(images)
        assert counts["predicted"] == left
        assert [row["image"] for row in rows] == sorted(os.listdir(images))
        np.testing.assert_allclose(
            embeddings(rows), capsight.load(model).embed(sorted(images.iterdir())), atol=1e-5
        )
        # So that the next kill falls between an old row's going and its successor's coming.
        for name in ("000000.png", "000001.png", "000002.png"):
            write_image(images / name, "green", (20 + int(writes), 12))


def _as_table(images, path):
    path.write_text(
        "id,file\n" + "".join(f"{n},images/{value.name}\n" for n, value in enumerate(images))
    )


def _as_parquet(images, path):
    cells = [{"bytes": image.read_bytes(), "path": image.name} for image in images]
    pq.write_table(pa.table({"image": cells}), path)


def _as_zip(images, path):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for image in images:
            archive.write(image, f"photos/{image.name}")
    path.write_bytes(content.getvalue())


def _as_tar(images, path):
    write_tar(path, [(image.name, image.read_bytes()) for image in images])


SOURCES = {"list.csv": _as_table, "a.parquet": _as_parquet, "a.zip": _as_zip, "a.tar": _as_tar}


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("name", SOURCES)
def test_datasets_without_captions(predict, model, images, tmp_path, name, is_remote):
    SOURCES[name](paths := sorted(images.iterdir()), tmp_path / name)
    with serving_folder(tmp_path) as url:
        source = f"{url}/{name}" if is_remote else tmp_path / name
        _, rows = predict(source)
        assert predict(source)[0]["unchanged"] == len(paths)
    distances = np.abs(embeddings(rows)[:, None] - capsight.load(model).embed(paths)).max(axis=2)
    assert (distances.shape, distances.min(axis=0).max() < 1e-5) == ((10, 10), True)


def test_a_captioned_dataset_gives_each_image_once(predict, corpus):
    counts, rows = predict(corpus.folder / "captioned")
    assert (counts["predicted"], len({row["image"] for row in rows})) == (58, 58)


def test_a_listed_image_that_is_missing_is_a_row(predict, images, tmp_path):
    _as_table(sorted(images.iterdir()), tmp_path / "list.csv")
    (images / "000004.png").unlink()
    _, rows = predict(tmp_path / "list.csv")
    assert [row["image"] for row in rows if row["error"]] == ["images/000004.png"]


def test_rows_of_two_models_are_never_mixed(predict, corpus, images, tmp_path):
    _, before = predict(images)
    corpus.bundle(tiny_config({"train.seed": 5})).save(other := tmp_path / "other")
    assert "by another model" in predict(images, model=other)
    assert "other columns" in predict(images, "--caption")
    assert rows_in(tmp_path / "out") == before
    _, rows = predict(images, "--replace", model=other)
    assert [row["model_digest"] for row in rows] == [folder_digest(other)] * 10


def test_mistakes_are_named(predict, images, tmp_path):
    assert "holds other files" in predict(images, out="images")
    assert "nowhere" in predict(tmp_path / "nowhere")
    assert "Add --caption" in predict(images, "--prompt", "a")
    predict(images)
    next((tmp_path / "out").glob("part-*")).write_bytes(b"PAR1")
    assert "is damaged. Delete it" in predict(images)


@pytest.mark.pipeline
def test_ray_gives_the_same_rows(predict, model, images, tmp_path):
    from support import sh

    (images / "broken.jpg").write_bytes(b"")
    flags = ("--caption", "--batch-size", "1")
    sh("capsight", "predict", model, images, "--out", "on-ray", "--ray", *flags, cwd=tmp_path)
    assert rows_in(tmp_path / "on-ray") == predict(images, *flags)[1]
