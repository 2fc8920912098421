"""Predictions and indexes follow their images by content, and lose no row by accident."""

import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import capsight
from capsight.api.session import Session
from capsight.data.io.locations import Location
from capsight.errors import CapsightError
from capsight.prediction import parquet_store
from capsight.search import index
from capsight.utils.files import folder_digest
from support import tiny_config
from writers import write_tar

COLOURS = ("red", "green", "blue", "white")


@pytest.fixture(scope="module")
def models(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed in (0, 1):
        corpus.bundle(tiny_config({"train.seed": seed})).save(folder / str(seed))
    return folder / "0", folder / "1"


def paint(path, colour):
    """Bitmaps all have one size, and here one time too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (20, 12), colour).save(path)
    os.utime(path, (1, 1))


class Follower:
    def __init__(self, command, models, folder):
        self.command, self.models, self.out = command, models, folder / "out"
        self.photos, self.said = folder / "set/photos", []
        self.source = self.photos
        for colour in COLOURS:
            paint(self.photos / f"{colour}.bmp", colour)

    def by_table(self, prefix="photos/"):
        self.source = self.photos.parent / "list.csv"
        self.source.write_text(
            "image,price\n" + "".join(f"{prefix}{name}.bmp,1\n" for name in COLOURS)
        )

    def __call__(self, model=0):
        session, arguments = Session(None, self.said.append), (self.models[model], self.source)
        if self.command == "index":
            return session.index(*arguments, self.out)
        return session.predict(*arguments, self.out, replace=True)

    def rows(self):
        """Unit vectors by file name."""
        if self.command == "index":
            table = index.connect(self.out).open_table(index.read_index_header(self.out)["table"])
            pairs = [(row["image"], row["vector"]) for row in table.to_arrow().to_pylist()]
        else:
            pairs = [(r["image"], r["embedding"]) for r in pq.read_table(self.out).to_pylist()]
        return {os.path.basename(k): (v / np.linalg.norm(v)).tolist() for k, v in pairs if v}

    def assert_current(self, model=0):
        paths, rows = sorted(self.photos.glob("*.bmp")), self.rows()
        assert sorted(rows) == [path.name for path in paths]
        for path, wanted in zip(paths, capsight.load(self.models[model]).embed(paths), strict=True):
            assert rows[path.name] == pytest.approx(wanted / np.linalg.norm(wanted), abs=1e-5)


@pytest.fixture(params=["predict", "index"])
def follow(request, models, tmp_path):
    return Follower(request.param, models, tmp_path)


def test_other_bytes_under_the_same_size_and_time_get_a_new_row(follow):
    follow()
    red, green = follow.photos / "red.bmp", follow.photos / "green.bmp"
    spare = red.rename(red.with_name("spare"))
    green.rename(red)
    spare.rename(green)
    paint(follow.photos / "blue.bmp", "black")
    assert follow().predicted == 3
    follow.assert_current()


def test_a_copy_of_the_same_bytes_is_read_once_and_not_predicted(follow, monkeypatch):
    follow()
    shutil.copytree(spare := follow.photos.rename(follow.photos.with_name("spare")), follow.photos)
    shutil.rmtree(spare)
    assert follow().unchanged == 4
    monkeypatch.setattr(Location, "read", lambda _: pytest.fail("it was read again"))
    assert follow().unchanged == 4
    follow.assert_current()


def test_a_file_that_may_not_be_read_keeps_its_row_and_is_tried_again(follow, monkeypatch):
    follow()
    before, plain = follow.rows(), Location._open

    def refusing(self, seekable):
        """Permissions do not bind root, whom CI may run as."""
        if self.name in ("red.bmp", "new.bmp"):
            raise PermissionError(13, "Permission denied")
        return plain(self, seekable)

    paint(follow.photos / "new.bmp", "black")
    paint(follow.photos / "red.bmp", "yellow")
    with monkeypatch.context() as patch:
        patch.setattr(Location, "_open", refusing)
        for _ in range(2):
            done = follow()
            assert (done.failed, done.unchanged, follow.rows()) == (2, 3, before)
    assert follow().predicted == 2
    follow.assert_current()


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_deleted_image_loses_its_row(follow, is_listed):
    if is_listed:
        follow.by_table()
    follow()
    (follow.photos / "red.bmp").unlink()
    follow()
    follow.assert_current()


def test_an_archive_beside_the_images_does_not_take_their_place(follow):
    follow()
    content = (follow.photos / "red.bmp").read_bytes()
    write_tar(follow.photos / "old_backup.tar", [(f"{n}.bmp", content) for n in range(12)])
    assert follow().unchanged == 4
    follow.assert_current()
    (follow.photos / "old_backup.tar").rename(follow.photos / "shard-000.tar")
    assert (follow().predicted, len(follow.rows())) == (12, 16)


@pytest.mark.parametrize("model", [0, 1])
@pytest.mark.parametrize("prefix", [None, "photos/", ""])
@pytest.mark.parametrize("has_mount_point", [True, False])
def test_an_unmounted_disk_costs_no_row(follow, tmp_path, prefix, has_mount_point, model):
    if prefix is not None:
        follow.by_table(prefix)
    follow()
    before = follow.rows()
    follow.photos.rename(tmp_path / "away")
    if has_mount_point:
        follow.photos.mkdir()
    with pytest.raises(CapsightError):
        follow(model)
    assert follow.rows() == before


def test_one_unmounted_folder_of_several_keeps_its_rows_and_blocks_a_new_model(follow, tmp_path):
    paint(tmp_path / "disk/black.bmp", "black")
    (follow.photos / "more").symlink_to(tmp_path / "disk")
    follow()
    before = follow.rows()
    (tmp_path / "disk").rename(tmp_path / "away")
    assert (follow().removed, follow.rows()) == (0, before)
    assert "1 images could not be reached, such as more/black.bmp" in follow.said[-1]
    with pytest.raises(CapsightError, match="were not replaced"):
        follow(1)
    assert follow.rows() == before
    (follow.photos / "more").unlink()
    assert follow(1).unchanged == 4
    follow.assert_current(1)


@pytest.mark.parametrize("step", ["_WHOLE", "_MOVING"])
def test_a_replacement_that_was_killed_on_its_way_in_is_finished(models, tmp_path, step):
    follow, other = (Follower("predict", models, tmp_path) for _ in range(2))
    other.out = tmp_path / "other"
    follow(), other(1)
    (other.out / parquet_store.LOCK).unlink(missing_ok=True)
    other.out.rename(follow.out / getattr(parquet_store, step))
    if step == "_MOVING":
        next(follow.out.glob("part-*")).unlink()
    assert follow(1).unchanged == 4
    digests = pq.read_table(follow.out)["model_digest"].to_pylist()
    assert digests == [folder_digest(models[1])] * 4


def test_overwritten_bytes_are_noticed(follow):
    follow()
    (path,) = [*follow.out.glob("part-*"), *follow.out.glob("*.lance/data/*")]
    content = bytearray(path.read_bytes())
    stored = pq.read_table(path)["embedding"][0].as_py() if follow.command == "predict" else None
    number = np.float32(max(stored or follow.rows()["red.bmp"])).tobytes()
    content[content.index(number[1:])] ^= 0x10
    path.write_bytes(content)
    with pytest.raises(CapsightError, match="is damaged"):
        follow()
