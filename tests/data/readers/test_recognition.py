"""Which reading wins, what is said about it, and what looks wrong in the result."""

import pytest
from PIL import Image

from capsight.cli.main import main
from capsight.config.documents import parse_assignments
from capsight.config.sections.data import SourceConfig
from capsight.data.io import delimited, json_files
from capsight.data.readers import open_source
from capsight.errors import CapsightError
from support import captions_by_image, inspected
from writers import csv_text, write_tree

PETS = [f"{label}/{number}.png" for label in ("cat", "dog") for number in range(3)]


def table(column, texts, names=PETS):
    return csv_text([("file", column), *zip(names, texts, strict=False)])


def sentences(word="pet"):
    return [f"A {word} in picture {number}" for number in range(6)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("credits.csv", table("title", sentences())),
        ("about.csv", table("photographer", ["Someone with a long name"] * 6)),
        ("about.csv", table("licence", ["CC BY 4.0"] * 6)),
        ("old.csv", table("caption", sentences(), [f"gone/{n}.png" for n in range(6)])),
        ("cat/0.txt", "Blurred, take again"),
        ("settings.json", "{broken"),
    ],
)
def test_what_does_not_account_for_the_images_is_listed_as_unused(tmp_path, name, content):
    found = inspected(write_tree(tmp_path, [*PETS, (name, content), ("README.txt", "About")]))
    assert (found["format"], found["classes"], found["problems"]) == ("class_folders", 2, [])
    assert [item.split()[0] for item in found["unused"]] == [name.replace("0.txt", "*.txt")]


def test_captions_outrank_the_folders_that_they_account_for(tmp_path):
    files = [
        ("new.csv", table("text", sentences())),
        ("old.csv", table("text", sentences("x")[:4])),
    ]
    found = inspected(write_tree(tmp_path, [*PETS, *files]))
    assert (found["format"], found["captions"], found["unused"]) == ("csv", 6, ["old.csv"])
    assert found["why"] == "new.csv is a table of images; it accounts for 6 of the 6 images"
    assert found["columns"] == "images in file; captions in text"


def test_a_tie_names_both_and_its_flag_unless_they_agree(tmp_path):
    beside = [(n.replace("png", "txt"), value) for n, value in zip(PETS, sentences(), strict=True)]
    write_tree(tmp_path, [*PETS, *beside, ("data.csv", table("text", sentences()))])
    assert inspected(tmp_path)["format"] == "csv"
    (tmp_path / "data.csv").write_text(table("text", sentences("animal")))
    with pytest.raises(
        CapsightError, match=r"both as csv \(data\.csv\) and as sidecars.*--format csv"
    ):
        inspected(tmp_path)
    assert captions_by_image(tmp_path, format="sidecars")["cat/0.png"] == sentences()[:1]


@pytest.mark.parametrize(("rows", "format"), [(8, "class_folders"), (60, "csv")])
def test_a_list_of_urls_outranks_only_a_handful_of_examples(tmp_path, rows, format):
    urls = [f"http://127.0.0.1/far{n}.png" for n in range(rows)]
    write_tree(tmp_path, [*PETS, ("x.csv", table("text", sentences() * 10, urls))])
    assert open_source(str(tmp_path), SourceConfig()).format == format


@pytest.mark.parametrize(
    ("inside", "path"), [("", "."), ("train", ".."), ("", "*/x.csv"), ("val", "../*/x.csv")]
)
def test_splits_do_not_depend_on_where_the_command_is_typed(tmp_path, monkeypatch, inside, path):
    rows = table("text", sentences(), ["0.png", "1.png"])
    files = (
        [f"{item}/0.png", f"{item}/1.png", (f"{item}/x.csv", rows)] for item in ("train", "val")
    )
    monkeypatch.chdir(write_tree(tmp_path, [file for item in files for file in item]) / inside)
    assert inspected(path)["splits"] == {"train": 2, "val": 2}


def test_a_copy_is_read_once_and_a_sample_is_not_taken_for_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("capsight.data.readers.recognition._ENOUGH", 2)
    rows = table("text", sentences(), ["0.png", "1.png", "2.png"])
    write_tree(tmp_path, [*PETS[:3], ("all.csv", rows), ("cat/all.csv", rows)])
    assert inspected(tmp_path)["captions"] == 3
    (tmp_path / "a_few.csv").write_text(rows[: rows.index("2.png")])
    with pytest.raises(CapsightError, match=r"both a_few\.csv and all\.csv.*data\.files"):
        inspected(tmp_path)


@pytest.mark.parametrize("name", ["captions.json", "annotations.json", "val.json"])
def test_a_file_that_is_meant_must_be_readable(tmp_path, name):
    with pytest.raises(CapsightError, match=rf"{name}.*invalid JSON"):
        inspected(write_tree(tmp_path, [*PETS, (name, '{"images": [')]))


def test_the_other_split_beside_a_given_file_is_pointed_out(tmp_path):
    write_tree(
        tmp_path,
        [*PETS, *((f"{item}.csv", table("text", sentences())) for item in ("train", "val"))],
    )
    assert inspected(tmp_path / "train.csv")["unused"] == ["val.csv"]


@pytest.mark.parametrize(
    ("texts", "warning"),
    [
        ([f"web_{n:04}" for n in range(6)], "like ids"),
        ([f"0 0.5 0.{n}" for n in range(6)], "like numbers"),
        ([f"2024-03-0{n + 1} 10:00:00" for n in range(6)], "like dates"),
        ([f'{{"seed": {n}}}' for n in range(6)], "like JSON"),
        ([f"cat 1 2 30 4{n}" for n in range(6)], "like boxes"),
        ([f"IMG_{n}.jpg" for n in range(6)], "like file names"),
        (["cat", "dog"] * 3, "like a few repeated labels"),
        (sentences(), None),
        ([f"{item}が庭で遊んでいる" for item in "猫犬鳥馬牛羊"], None),
    ],
)
def test_odd_captions_are_warned_of(tmp_path, texts, warning):
    found = inspected(write_tree(tmp_path, [*PETS, ("data.csv", table("caption", texts))]))
    about = [
        warning.partition("look ")[2] for warning in found["warnings"] if "captions" in warning
    ]
    assert [item[: len(warning or "")] for item in about] == ([warning] if warning else [])


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        (("train", "test"), "like splits"),
        (("images", "masks"), "parts"),
        (("cat", "Cat"), "spelling"),
        (("train", "car"), None),
    ],
)
def test_odd_classes_are_warned_of(tmp_path, labels, warning):
    found = inspected(write_tree(tmp_path, [*PETS, ("data.csv", table("label", labels * 3))]))
    about = [warning for warning in found["warnings"] if "lasses" in warning]
    assert [warning in item for item in about] == [True] * bool(warning)


def test_flat_images_are_counted(tmp_path):
    write_tree(tmp_path, PETS)
    for name in PETS[2:]:
        Image.linear_gradient("L").save(tmp_path / name)
    found = inspected(tmp_path)
    assert [warning[:32] for warning in found["warnings"]] == ["2 of 6 images come out flat, as "]
    assert sorted(sample["grey_levels"] for sample in found["samples"]) == [
        1,
        1,
        256,
        256,
        256,
        256,
    ]


def test_inspect_and_init_say_what_they_concluded(tmp_path, capsys):
    ids = [f"web_{n}" for n in range(6)]
    write_tree(tmp_path / "set", [*PETS, ("data.csv", table("text", ids)), ("more.xml", "<a/>")])
    for command in (["inspect"], ["init", str(tmp_path / "new"), "--data"]):
        assert main([*command, str(tmp_path / "set")]) == 0
        said = capsys.readouterr().out
        for fact in (
            "csv",
            "data.csv is a table",
            "captions in text",
            "gives none",
            "more.xml",
            "like ids",
        ):
            assert fact in said
        assert sum(".png  " in line for line in said.splitlines()) == 3


@pytest.mark.parametrize(
    "text", ["*/x.json", "{a,b}/x.json", "day #1/x.json", "[old]*.json", "2024"]
)
def test_a_pattern_or_a_name_is_text(text):
    for key in ("data.files", "evaluate.probe.reading.files", "data.caption_column"):
        assert parse_assignments([f"{key}={text}"]) == {key: text}
    assert parse_assignments(["data.files=null", 'data.path="a"']) == {
        "data.files": None,
        "data.path": "a",
    }


def test_a_star_may_stand_for_folders(tmp_path):
    files = [(f"{item}/x.json", {"0.png": f"A small {item} on grass"}) for item in ("cat", "dog")]
    found = inspected(write_tree(tmp_path, [*PETS, *files]), files="*/x.json")
    assert sorted(sample["captions"][0][8:11] for sample in found["samples"]) == ["cat", "dog"]


@pytest.mark.parametrize(("separator", "first"), [("\t", ['"Open']), (",", None)])
def test_two_stray_quotes_swallow_no_rows(tmp_path, separator, first):
    text = 'file|text\ncat/0.png|"Open\ncat/1.png|Between\ncat/2.png|12"\n'.replace("|", separator)
    found = captions_by_image(write_tree(tmp_path, [*PETS, ("x.csv", text)]) / "x.csv")
    assert [found.get(name) for name in PETS[:3]] == [first, ["Between"], ['12"']]


def test_a_quote_or_a_string_without_end_is_refused_at_its_limit(tmp_path, monkeypatch):
    for module in (delimited, json_files):
        monkeypatch.setattr(module, "MAX_LINE_CHARACTERS", 200_000)
    rows = 'file,text\ncat/0.png,Fine\ncat/1.png,"Open\n' + "cat/2.png,Some text\n" * 30_000
    write_tree(tmp_path, [("x.csv", rows), ("x.json", '{"images":\n["' + "[a]" * 800_000 + '"]}')])
    for name, message in {
        "x.csv": "line 3: a quote opens",
        "x.json": "line 2: a string is over",
    }.items():
        with pytest.raises(CapsightError, match=f"{name}, {message}"):
            inspected(tmp_path / name)
