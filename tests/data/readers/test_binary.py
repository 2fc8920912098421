"""Archives and binary records: read exactly, and when damaged, refused or reported."""

import contextlib
import io
import random
import tarfile
import zlib

import numpy as np
import pytest
from PIL import Image

from capsight.config.sections.data import SourceConfig
from capsight.data.images import open_image
from capsight.data.io import hadoop
from capsight.data.io.locations import Location
from capsight.data.prepare.rows import Rules, check
from capsight.data.readers import open_source
from capsight.data.samples import Sample
from capsight.errors import CapsightError
from support import FIXTURES, inspected
from writers import parquet, png, write_tar

SEQUENCE_FILES = sorted((FIXTURES / "hadoop").glob("*.seq"))


def records(path, **settings):
    return list(open_source(str(path), SourceConfig(**settings)).records())


def damaged(content, dice):
    content = bytearray(content)
    for _ in range(dice.randint(1, 3)):
        place = dice.randrange(len(content) + 1)
        removed = dice.choice([0, 1, 1, 1, 4, len(content)])
        odd = dice.choice([b"", b"\xff" * 4, b"\x7f\xff\xff\xff", b"\x88", dice.randbytes(1)])
        content[place : place + removed] = odd
    return bytes(content)


@pytest.mark.parametrize("path", SEQUENCE_FILES, ids=lambda path: path.stem)
def test_what_hadoop_itself_wrote(path):
    samples = records(path)
    assert [sample.labels for sample in samples] == [(0,), (1,), (2,)] * 2
    assert samples[1].key == "n1.jpg"
    for number, sample in enumerate(samples):
        y, x = np.mgrid[: 4 + 2 * number, : 5 + number]
        rgb = np.stack([np.full_like(x, 200 + number), y, x], axis=-1)
        np.testing.assert_array_equal(open_image(sample.image), rgb)


def test_labels_above_the_class_count_are_dropped_and_listed():
    assert inspected(SEQUENCE_FILES[0])["classes"] == 3
    found = inspected(SEQUENCE_FILES[0], classes=2)
    assert (found["images"], found["classes"], len(found["problems"])) == (4, 2, 2)
    assert "record 3: its label 3 is above data.classes" in found["problems"][0]


@pytest.mark.parametrize("path", SEQUENCE_FILES, ids=lambda path: path.stem)
def test_a_cut_sequence_file_is_refused_unless_it_ends_between_records(path, tmp_path):
    content, whole = path.read_bytes(), list(hadoop.sequence_records(Location(str(path))))
    cut, accepted = tmp_path / "cut.seq", 0
    for end in range(len(content)):
        cut.write_bytes(content[:end])
        with contextlib.suppress(CapsightError):
            found = list(hadoop.sequence_records(Location(str(cut))))
            assert found == whole[: len(found)]
            accepted += 1
    assert 1 <= accepted <= 2 * len(whole)


def test_a_compression_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(hadoop, "MAX_RECORD_BYTES", 10_000)
    content = (FIXTURES / "hadoop/record-default.seq").read_bytes()
    header, value = content[: content.index(b"Hadoop") + 6 + 16], zlib.compress(bytes(10**6))
    record = (2 + len(value)).to_bytes(4) + (2).to_bytes(4) + b"\x011" + value
    (tmp_path / "bomb.seq").write_bytes(header + record)
    with pytest.raises(CapsightError, match=r"bomb\.seq, byte \d+.*over the limit"):
        records(tmp_path / "bomb.seq")


def sound_files(folder):
    members = [
        (f"{i}.{kind}", png(i) if kind == "png" else b"x")
        for i in range(3)
        for kind in ("png", "txt")
    ]
    (folder / "test_batch.bin").write_bytes(bytes(3073 * 2))
    return [
        *SEQUENCE_FILES,
        write_tar(folder / "a.tar", members),
        write_tar(folder / "a.tar.gz", members, "w:gz"),
        write_tar(folder / "a.tar.bz2", members, "w:bz2"),
        folder / "test_batch.bin",
        parquet(folder),
    ]


@pytest.mark.parametrize("seed", range(4))
def test_fuzzed_containers_give_records_or_an_error_that_names_them(tmp_path, seed):
    dice, outcomes = random.Random(seed), set()
    for sound in sound_files(tmp_path):
        content, path = sound.read_bytes(), tmp_path / f"fuzzed-{sound.name}"
        for _ in range(60):
            path.write_bytes(damaged(content, dice))
            try:
                rows = [check(record, Rules("objects"))[0] for record in records(path)]
                outcomes.add("read" if all(rows) else "reported")
            except CapsightError as error:
                outcomes.add("refused" if path.name in str(error) else str(error))
    assert outcomes == {"read", "reported", "refused"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP"])
def test_an_image_that_passes_the_check_opens_in_training(kind):
    dice, encoded, verdicts = random.Random(0), io.BytesIO(), set()
    Image.effect_mandelbrot((40, 24), (-2, -1, 1, 1), 30).convert("RGB").save(encoded, kind)
    for _ in range(150):
        content = damaged(encoded.getvalue(), dice)
        row, problems = check(Sample("a", content, "here", captions=("x",)), Rules("captions"))
        assert open_image(content).size == (row["width"], row["height"]) if row else problems
        verdicts.add(bool(row))
    assert verdicts == {True, False}


@pytest.mark.parametrize("end", [0, 300, 1024, 2048, 2048 + 100, 2048 + 520])
def test_a_cut_tar_is_never_taken_for_a_short_one(tmp_path, end):
    members = [("0.png", png(0)), ("0.txt", b"x"), ("1.png", png(1)), ("1.txt", b"y")]
    path = write_tar(tmp_path / "a.tar", members)
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(CapsightError, match=r"a\.tar.*not a whole tar file"):
        inspected(path)


def test_webdataset_reports_samples_that_lack_a_part(tmp_path):
    members = [("a.1.png", png(0)), ("a.1.txt", b"x\ny"), ("a.2.png", png(1)), ("b.txt", b"y")]
    members += [("c.png", png(2)), ("c.json", b"{"), ("._d.png", b"litter")]
    found = inspected(write_tar(tmp_path / "a.tar", members))
    assert [(s["image"], s["captions"]) for s in found["samples"]] == [("a.1.png", ["x\ny"])]
    assert [line.split(", ")[1][:12] for line in found["problems"]] == [
        *("a.2: a.2.png", "b: no image ", "c: invalid J")
    ]


def test_a_huge_member_is_refused_by_its_header(tmp_path):
    member = tarfile.TarInfo("huge.png")
    member.size = 2**32
    (tmp_path / "a.tar").write_bytes(member.tobuf())
    with pytest.raises(CapsightError, match=r"a\.tar, huge\.png: it is over the limit of 256 MiB"):
        inspected(tmp_path / "a.tar")


@pytest.mark.filterwarnings("ignore")
def test_too_many_pixels_are_refused_by_the_header():
    sample = Sample("a", b"P6 10001 10000 255\n", "here", captions=("x",))
    assert "over the limit of 100,000,000 pixels" in str(check(sample, Rules("captions"))[1])

    sample = sample._replace(image=b"P6 1 1000001 255\n")
    assert "1,000,000 pixels for a side" in str(check(sample, Rules("captions"))[1])
