import json
import tarfile

import pytest

from capsight.config.schema import DataConfig
from capsight.data.readers import read_captioned
from capsight.data.readers.class_folders import read_class_folders
from capsight.errors import CapsightError
from support import write_image

TOKENS = "a.jpg#0\tA café .\na.jpg#1\tTwo #1 fans\n\nb.jpg#0\tNA\nc.jpg#0\tHeld out\n"


def read(folder, **settings):
    return read_captioned(DataConfig(path=str(folder), **settings))


def captions(source):
    return {split: {s.key: s.captions for s in rows} for split, rows in source.splits.items()}


@pytest.fixture
def flickr(tmp_path):
    for name in "abc":
        write_image(tmp_path / "Flicker8k_Dataset" / f"{name}.jpg")
    for split, name in {"train": "a", "dev": "b", "test": "c"}.items():
        (tmp_path / f"Flickr_8k.{split}Images.txt").write_text(f"{name}.jpg\n")
    (tmp_path / "Flickr8k.lemma.token.txt").write_text("a.jpg#0\tnot these\n")
    (tmp_path / "Flickr8k.token.txt").write_text(TOKENS, encoding="utf-8")
    return tmp_path


def write_coco(folder, subset, images, annotations):
    for name in images.values():
        write_image(folder / subset / name)
    dataset = {
        "images": [{"id": key, "file_name": name} for key, name in images.items()],
        "annotations": [{"image_id": key, "caption": text} for key, text in annotations],
    }
    (folder / "annotations").mkdir(exist_ok=True)
    path = folder / "annotations" / f"captions_{subset}.json"
    path.write_text(json.dumps(dataset))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_flickr_however_it_was_saved(flickr, encoding, newline):
    (flickr / "Flickr8k.token.txt").write_text(TOKENS, encoding=encoding, newline=newline)
    assert captions(read(flickr)) == {
        "train": {"a.jpg": ("A café .", "Two #1 fans")},
        "val": {"b.jpg": ("NA",)},
    }


def test_flickr_from_a_spreadsheet(flickr):
    lines = ['"a.jpg#0"\t"Two ""dogs"", running"\t', 'b.jpg#0\t"Stop" means "stop"']
    (flickr / "Flickr8k.token.txt").write_text("\n".join(lines))
    assert captions(read(flickr)) == {
        "train": {"a.jpg": ('Two "dogs", running',)},
        "val": {"b.jpg": ('"Stop" means "stop"',)},
    }


def test_flickr_reports_what_it_leaves_out(flickr):
    (flickr / "Flickr8k.token.txt").write_text(TOKENS + "a.jpg#2\t\nd.jpg#0\tStray\n", "utf-8")
    (flickr / "Flickr_8k.trainImages.txt").write_text("a.jpg\ne.jpg\n")
    problems = sorted(str(problem).removeprefix(f"{flickr}/") for problem in read(flickr).problems)
    assert problems == [
        "Flickr8k.token.txt, line 1: a.jpg has an empty caption",
        "Flickr8k.token.txt, line 7: d.jpg is in no split list",
        "Flickr_8k.trainImages.txt, line 2: e.jpg has no caption",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("Flickr8k.token.txt", b"a.jpg#0\tfine\nnonsense\n", "line 2: expected IMAGE#NUMBER"),
        ("Flickr8k.token.txt", b"z.jpg#0\tfine\n", "z.jpg, were not found"),
        ("Flickr8k.token.txt", b"a.jpg#0\tfine\tremark", "line 1: expected IMAGE#NUMBER"),
        ("Flickr8k.token.txt", b"", "lists no images"),
        ("Flickr8k.token.txt", "a.jpg#0\té\n".encode() + b"b.jpg#0\t\xe9", "line 2.*not valid"),
        ("Flickr_8k.trainImages.txt", b"", "this list is empty"),
        ("Flickr_8k.devImages.txt", b"a.jpg\n", "Keep each image in one split"),
    ],
)
def test_flickr_faults(flickr, name, content, message):
    (flickr / name).write_bytes(content)
    with pytest.raises(CapsightError, match=message):
        read(flickr)


def test_coco_keeps_ids_apart_and_reports_strays(tmp_path):
    images = {"007": "a.jpg", 7: "b.jpg", 0: "mute.jpg"}
    write_coco(tmp_path, "train2017", images, [("007", "Bond"), (7, " seven "), (8, "stray")])
    write_coco(tmp_path, "val2017", {0: "v.jpg"}, [(0, "one"), (0, "two")])
    source = read(tmp_path)
    assert captions(source) == {
        "train": {"a.jpg": ("Bond",), "b.jpg": ("seven",)},
        "val": {"v.jpg": ("one", "two")},
    }
    assert [problem.cause for problem in source.problems] == [
        "mute.jpg has no caption",
        "it has captions but is not in `images`",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [', "line 1, column 13: invalid JSON"),
        ('{"images": [{"id": 1}], "annotations": []}', r"images\.0\.file_name: Field required"),
        ("[]", "top level"),
        (json.dumps({"images": [{"id": 1, "file_name": "a"}] * 2, "annotations": []}), "unique"),
    ],
)
def test_coco_faults(tmp_path, text, message):
    (tmp_path / "captions.json").write_text(text)
    with pytest.raises(CapsightError, match=rf"captions\.json.*{message}"):
        read(tmp_path)


def test_a_made_split_is_stable_as_the_data_grows(tmp_path):
    def validation_keys(count):
        images = {i: f"{i}.png" for i in range(count)}
        write_coco(tmp_path, "all", images, [(i, "text") for i in images])
        return set(captions(read(tmp_path, validation_share=0.3))["val"])

    small, large = validation_keys(40), validation_keys(100)
    assert small == {key for key in large if int(key.removesuffix(".png")) < 40}
    assert 20 <= len(large) <= 40


def test_a_wrong_path_is_explained(tmp_path):
    with pytest.raises(CapsightError, match="does not exist"):
        read(tmp_path / "absent")
    with pytest.raises(CapsightError, match=r"does not hold COCO captions .* or a Flickr"):
        read(tmp_path)
    with pytest.raises(CapsightError, match="is a file"):
        read(write_image(tmp_path / "a.png"))


def test_class_folders_read_alike_from_a_folder_and_a_tar(tmp_path):
    folder = tmp_path / "set"
    for name in ("train/dog/1.png", "train/cat/2.JPG", "train/cat/._2.JPG", "val/dog/3.png"):
        write_image(folder / name)
    (folder / "train/cat/Thumbs.db").write_text("litter")
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        archive.add(folder, "set")
    for source in map(read_class_folders, (folder, tmp_path / "set.tar.gz")):
        assert source.classes == ["cat", "dog"]
        labels = {split: [s.labels for s in rows] for split, rows in source.splits.items()}
        assert labels == {"train": [(0,), (1,)], "test": [(1,)]}

    write_image(folder / "val/fox/4.png")
    with pytest.raises(CapsightError, match="fox is in the test split only"):
        read_class_folders(folder)
    (tmp_path / "cut.tar.gz").write_bytes((tmp_path / "set.tar.gz").read_bytes()[:200])
    with pytest.raises(CapsightError, match="not a whole tar file"):
        read_class_folders(tmp_path / "cut.tar.gz")


@pytest.mark.parametrize(("name", "train", "val"), [("flickr8k", 5997, 1000), ("coco", 50, 50)])
def test_real_datasets(shared_data, name, train, val):
    source = read(shared_data / name)
    assert {split: len(rows) for split, rows in source.splits.items()} == {
        "train": train,
        "val": val,
    }
    for sample in source.splits["train"] + source.splits["val"]:
        assert sample.image.is_file()
        assert len(sample.captions) >= 5
