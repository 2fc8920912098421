import json
import pickle
import re
from dataclasses import replace
from itertools import islice

import psutil
import pytest
from PIL import Image

from capsight.config.sections.data import DataConfig
from capsight.data import shards
from capsight.data.prepare import chunks as packing
from capsight.data.prepare.pipeline import prepare
from capsight.data.readers import open_source
from capsight.data.shards import Shards
from capsight.errors import CapsightError
from capsight.utils.files import folder_digest
from pictures import picture
from support import inspected, prepare_from, write_image
from writers import csv_text


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Seven training images and one for validation, in shards of two."""
    monkeypatch.setattr(packing, "IMAGES_PER_SHARD", 2)
    rows = [(f"{i}.jpg", f"number {i}", "train" if i < 7 else "val") for i in range(8)]
    for i in range(8):
        write_image(tmp_path / f"{i}.jpg", (i * 30, 0, 0))
    (tmp_path / "data.csv").write_text(csv_text([("image", "caption", "split"), *rows]))
    return tmp_path / "data.csv"


def test_rows_survive_whole_and_no_worker_count_changes_a_byte(table, tmp_path):
    for workers in (1, 2):
        prepare_from(table, tmp_path / f"by {workers}", workers)
    assert folder_digest(tmp_path / "by 1") == folder_digest(tmp_path / "by 2")
    for in_memory in (False, True):
        train = Shards(tmp_path / "by 1", "train", in_memory)
        assert [train.value(row, "image") for row in range(len(train))] == [
            (tmp_path / f"{i}.jpg").read_bytes() for i in range(7)
        ]
        assert b"JFIF" not in pickle.dumps(train)
    maps = str(psutil.Process().memory_maps())
    assert len(train) == 7
    assert "by 1" not in maps


def test_bad_images_are_listed_and_too_many_fail(table, tmp_path):
    (tmp_path / "2.jpg").unlink()
    (tmp_path / "3.jpg").write_bytes((tmp_path / "3.jpg").read_bytes()[:-20])
    with pytest.raises(
        CapsightError, match=r"(?s)2 of 8 images.*max_skipped_share.*line 5: 3\.jpg"
    ):
        prepare_from(table, tmp_path / "out", 1, max_skipped_share=0.2)
    assert not (tmp_path / "out").exists()

    counts = prepare_from(table, tmp_path / "out", 1, max_skipped_share=0.25)
    assert (counts["train_images"], counts["skipped_images"], counts["problems"]) == (5, 2, 2)
    listed = (tmp_path / "out" / "problems.txt").read_text().splitlines()
    assert [line.split(": ")[0] for line in listed] == [f"{table}, line 4", f"{table}, line 5"]
    train = Shards(tmp_path / "out", "train")
    assert [train.value(row, "key")[0] for row in range(5)] == list("01456")


def test_an_interrupted_run_goes_on_and_redoes_only_what_changed(table, tmp_path):
    config = DataConfig(path=str(table), test_split=False)
    source = open_source(config.path, config)

    def interrupted():
        yield from islice(source.records(), 7)
        yield from [next(source.records())] * 2
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(replace(source, records=interrupted), tmp_path / "out", config, print, workers=1)
    write_image(tmp_path / "0.jpg", "blue")
    (tmp_path / "out.drafts" / "train-00001.arrow").write_bytes(b"")
    said = []
    prepare(source, tmp_path / "out", config, said.append, workers=1)
    assert said[0] == "2 images were packed by an earlier run"
    assert said[1].startswith("warning: 8 of 8 images come out flat")
    prepare_from(table, tmp_path / "unbroken", 1)
    assert folder_digest(tmp_path / "out") == folder_digest(tmp_path / "unbroken")
    assert not (tmp_path / "out.drafts").exists()


def test_large_images_make_more_shards_not_larger_ones(table, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "BYTES_PER_SHARD", 1)
    prepare_from(table, tmp_path / "out", 1)
    keys = list(Shards(tmp_path / "out", "train").column_by_shard("key"))
    assert keys == [[f"{i}.jpg"] for i in range(7)]


def test_shrinking_keeps_the_shape_upright_and_leaves_small_images(table, tmp_path):
    sideways, exif = Image.new("RGB", (400, 100), "white"), Image.Exif()
    sideways.paste("black", (0, 0, 200, 100))
    exif[0x0112] = 6
    sideways.save(tmp_path / "0.jpg", exif=exif)
    prepare_from(table, tmp_path / "out", 1, shrink_to=20)
    train = Shards(tmp_path / "out", "train")
    assert train.image(0).size == (20, 80)
    assert [train.image(0).getpixel((10, y))[0] > 128 for y in (10, 70)] == [False, True]
    assert train.value(1, "image") == (tmp_path / "1.jpg").read_bytes()


def test_exact_duplicates_across_splits_are_reported(table, tmp_path):
    picture(4).save(tmp_path / "4.jpg")
    for twin in ("5.jpg", "7.jpg"):
        (tmp_path / twin).write_bytes((tmp_path / "4.jpg").read_bytes())
    found = inspected(table)
    assert (found["images"], found["duplicates_across_splits"]) == (8, 2)
    assert [re.sub(r"(train|val) split", "-", problem) for problem in found["problems"]] == [
        f"{n}.jpg in the -: a copy of 7.jpg in the test split, and so left out" for n in (4, 5)
    ]


def test_a_test_split_that_is_not_wanted_is_never_packed(table, tmp_path):
    table.write_text(table.read_text() + "absent.jpg,unseen,test\n")
    assert prepare_from(table, tmp_path / "out", 1)["problems"] == 0
    with pytest.raises(CapsightError, match="has no test split"):
        Shards(tmp_path / "out", "test")


def test_the_report(table, tmp_path):
    text = table.read_text().replace("number 0", "<script>a b c").replace("number 7", "number 犬")
    table.write_text(text, encoding="utf-8")
    counts = prepare_from(table, tmp_path / "out", 1, tmp_path / "report")
    # The pieces are "number", a space, and the character that training never saw.
    assert (counts["captions"], counts["unknown_token_rate"]) == (8, pytest.approx(1 / 3))
    assert json.loads((tmp_path / "report/report.json").read_text())["histogram"] == {
        "2": 6,
        "3": 1,
    }
    page = (tmp_path / "report/report.html").read_text("utf-8").partition("<h2>Training images")[2]
    assert (page.count("<img"), "<script>" in page, "&lt;script&gt;" in page) == (7, False, True)
    assert Image.open(tmp_path / "report/contact_sheet.png").height > 2 * 192


def test_many_shards_need_neither_many_descriptors_nor_many_maps(table, tmp_path, monkeypatch):
    prepare_from(table, tmp_path / "out", 1)
    monkeypatch.setattr(shards, "MOST_MAPPED", 2)
    before, train = psutil.Process().num_fds(), Shards(tmp_path / "out", "train")
    assert [train.value(row, "key")[0] for row in (0, 2, 4, 6, 1)] == list("02461")
    assert psutil.Process().num_fds() <= before
    assert sum(str(tmp_path) in m.path for m in psutil.Process().memory_maps()) == 2


def test_a_damaged_or_newer_dataset_is_refused(table, tmp_path):
    out = tmp_path / "out"
    prepare_from(table, out, 1)
    (out / "val-00000.arrow").write_bytes(b"junk")
    with pytest.raises(CapsightError, match=r"val-00000\.arrow.*damaged"):
        Shards(out, "val").image(0)
    (out / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(CapsightError, match="Upgrade capsight"):
        Shards(out, "val")
