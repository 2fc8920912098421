import pickle

import pytest

from capsight.data import preparing
from capsight.data.samples import Sample, Source
from capsight.data.shards import Shards
from capsight.errors import CapsightError
from capsight.files import folder_digest
from support import write_image


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "IMAGES_PER_SHARD", 2)
    samples = [
        Sample(
            f"{i}.jpg", write_image(tmp_path / f"{i}.jpg", (i * 30, 0, 0)), f"line {i}", (f"n{i}",)
        )
        for i in range(8)
    ]
    return Source("test", {"train": samples[:7], "val": samples[7:]})


def test_rows_survive_whole_and_the_bytes_are_reproducible(source, tmp_path):
    for name in ("first", "second"):
        preparing.prepare(source, tmp_path / name, 0, print)
    assert folder_digest(tmp_path / "first") == folder_digest(tmp_path / "second")
    shards = Shards(tmp_path / "first", "train")
    assert [shards.value(row, "image") for row in range(len(shards))] == [
        sample.image.read_bytes() for sample in source.splits["train"]
    ]
    assert b"JFIF" not in pickle.dumps(shards)


def test_bad_images_are_listed_and_too_many_fail(source, tmp_path):
    (tmp_path / "2.jpg").unlink()
    (tmp_path / "3.jpg").write_bytes((tmp_path / "3.jpg").read_bytes()[:-20])
    with pytest.raises(
        CapsightError, match=r"(?s)2 of 8 images.*max_skipped_share.*line 3: 3\.jpg"
    ):
        preparing.prepare(source, tmp_path / "out", 0.2, print)
    with pytest.raises(CapsightError, match="holds no prepared data"):
        Shards(tmp_path / "out", "train")

    counts = preparing.prepare(source, tmp_path / "out", 0.25, print)
    assert counts == {"train_images": 5, "val_images": 1, "skipped_images": 2, "problems": 2}
    listed = (tmp_path / "out" / "problems.txt").read_text().splitlines()
    assert [line.split(":")[0] for line in listed] == ["line 2", "line 3"]
    # The second shard is now empty.
    shards = Shards(tmp_path / "out", "train")
    assert [shards.value(row, "key")[0] for row in range(5)] == list("01456")


def test_a_damaged_or_newer_dataset_is_refused(source, tmp_path):
    out = tmp_path / "out"
    preparing.prepare(source, out, 0, print)
    (out / "val-00000.arrow").write_bytes(b"junk")
    with pytest.raises(CapsightError, match=r"val-00000\.arrow.*damaged"):
        Shards(out, "val").image(0)
    (out / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(CapsightError, match="Upgrade capsight"):
        Shards(out, "val")
