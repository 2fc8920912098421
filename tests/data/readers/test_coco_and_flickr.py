import json
import random

import pytest

from capsight.data.io import json_files, locations
from capsight.data.shards import Shards
from capsight.errors import CapsightError
from support import captions_by_image, inspected, prepare_from, write_image
from writers import write_json

TOKENS = "a.jpg#0\tA café .\na.jpg#1\tTwo #1 fans\n\nb.jpg#0\tNA\nc.jpg#0\tHeld out\n"


@pytest.fixture
def flickr(tmp_path):
    for name, colour in {"a": "red", "b": "blue", "c": "green"}.items():
        write_image(tmp_path / "Flicker8k_Dataset" / f"{name}.jpg", colour)
    for split, name in {"train": "a", "dev": "b", "test": "c"}.items():
        (tmp_path / f"Flickr_8k.{split}Images.txt").write_text(f"{name}.jpg\n")
    (tmp_path / "Flickr8k.lemma.token.txt").write_text("a.jpg#0\tnot these\n")
    (tmp_path / "Flickr8k.token.txt").write_text(TOKENS, encoding="utf-8")
    return tmp_path


def write_coco(folder, subset, images, annotations):
    for number, name in enumerate(images.values()):
        write_image(folder / subset / name, (number, len(subset), 0))
    dataset = {
        "images": [{"id": key, "file_name": name} for key, name in images.items()],
        "annotations": [{"image_id": key, "caption": text} for key, text in annotations],
    }
    return write_json(folder / "annotations" / f"captions_{subset}.json", dataset)


def test_flickr_splits_come_from_its_lists(flickr):
    samples = inspected(flickr)["samples"]
    assert [(s["split"], s["captions"]) for s in samples] == [
        ("train", ["A café .", "Two #1 fans"]),
        ("val", ["NA"]),
        ("test", ["Held out"]),
    ]


@pytest.mark.parametrize("separator", "\t,;")
def test_flickr_from_a_spreadsheet(flickr, separator):
    lines = ["My captions|", "image|caption", '"a.jpg#0"|"Two ""dogs"",\nrunning"|', "|"]
    lines += ['b.jpg#0|"Stop" means "stop"', "c.jpg#0|One , two ; three"]
    (flickr / "Flickr8k.token.txt").write_text("\n".join(lines).replace("|", separator))
    assert captions_by_image(flickr) == {
        "a.jpg": ['Two "dogs",\nrunning'],
        "b.jpg": ['"Stop" means "stop"'],
        "c.jpg": ["One , two ; three"],
    }


def test_flickr_reports_what_it_leaves_out(flickr):
    (flickr / "Flickr8k.token.txt").write_text(TOKENS + "a.jpg#2\t\nd.jpg#0\tStray\n", "utf-8")
    (flickr / "Flickr_8k.trainImages.txt").write_text("a.jpg\ne.jpg\n")
    assert sorted(line.removeprefix(f"{flickr}/") for line in inspected(flickr)["problems"]) == [
        "Flickr8k.token.txt, line 6: a.jpg has an empty caption",
        "Flickr8k.token.txt, line 7: d.jpg is in no split list",
        "Flickr_8k.trainImages.txt, line 2: e.jpg has no caption",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("Flickr8k.token.txt", b"a.jpg#0\tfine\nnonsense\n", "line 2: expected IMAGE#NUMBER"),
        ("Flickr8k.token.txt", b"a.jpg#0\tfine\tremark", "line 1: expected IMAGE#NUMBER"),
        ("Flickr8k.token.txt", b'a.jpg#0\t"open\nnonsense', "line 1: expected IMAGE#NUMBER"),
        ("Flickr8k.token.txt", b"", "lists no images"),
        ("Flickr8k.token.txt", "a.jpg#0\té\n".encode() + b"b.jpg#0\t\xe9", "line 2.*not valid"),
        ("Flickr_8k.trainImages.txt", b"", "this list is empty"),
        ("Flickr_8k.devImages.txt", b"a.jpg\n", "Keep each image in one split"),
    ],
)
def test_flickr_faults(flickr, name, content, message):
    (flickr / name).write_bytes(content)
    with pytest.raises(CapsightError, match=message):
        inspected(flickr)


def test_coco_keeps_ids_apart_and_reports_strays(tmp_path):
    images = {"007": "a.jpg", 7: "b.jpg", 0: "mute.jpg"}
    write_coco(tmp_path, "train2017", images, [("007", "Bond"), ("7", " seven "), (8, "stray")])
    write_coco(tmp_path, "eval", {0: "v.png"}, [(0, "one"), (0, "two")])
    found = inspected(tmp_path)
    assert [(s["split"], s["image"], s["captions"]) for s in found["samples"]] == [
        ("train", "a.jpg", ["Bond"]),
        ("train", "b.jpg", ["seven"]),
        ("val", "v.png", ["one", "two"]),
    ]
    assert [line.rpartition("image id ")[2] for line in found["problems"]] == [
        "0: mute.jpg has no caption",
        "8: it is annotated but is not in `images`",
    ]


@pytest.mark.parametrize("largest_read_whole", [2**20, 0])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [', "line 1.*invalid JSON"),
        ('{"images": [{"id": 1}], "annotations": []}', r"images\.0\.file_name: Field required"),
        ('{"images": [{"id": 1, "file_name": "a"}], "annotations": [{}]}', r"annotations\.0"),
        ("{}", "top level"),
        (json.dumps({"images": [{"id": 1, "file_name": "a"}] * 2, "annotations": []}), "unique"),
        ('{"images": ' + "[" * 100_000, "nested deeper than the limit of 64"),
    ],
    ids=range(6),
)
def test_coco_faults(tmp_path, monkeypatch, largest_read_whole, text, message):
    monkeypatch.setattr(json_files, "LARGEST_READ_WHOLE", largest_read_whole)
    (tmp_path / "captions.json").write_text(text)
    with pytest.raises(CapsightError, match=rf"captions\.json.*{message}"):
        inspected(tmp_path)


@pytest.mark.parametrize("seed", range(20))
def test_only_brackets_outside_strings_count_as_nesting(tmp_path, monkeypatch, seed):
    dice = random.Random(seed)
    monkeypatch.setattr(locations, "_PIECE", dice.randint(8, 40))
    depth, value = 63 + seed % 4, []
    for _ in range(depth - 1):
        value = ["".join(dice.choices('[]{}"\\', k=dice.randint(0, 6))), value]
    file = locations.Location(str(write_json(tmp_path / "a.json", value)))
    if depth > 64:
        with pytest.raises(CapsightError, match="nested deeper"):
            json_files.JsonFile(file)
    else:
        assert list(json_files.JsonFile(file).items("")) == value


def test_a_made_split_is_stable_as_the_data_grows(tmp_path):

    def validation_keys(count):
        images = {i: f"{i}.png" for i in range(count)}
        write_coco(tmp_path / "set", "all", images, [(i, "text") for i in images])
        prepare_from(tmp_path / "set", tmp_path / str(count), validation_share=0.3)
        return set(*Shards(tmp_path / str(count), "val").column_by_shard("key"))

    small, large = validation_keys(40), validation_keys(100)
    assert small == {key for key in large if int(key.removesuffix(".png")) < 40}
    assert 20 <= len(large) <= 40
