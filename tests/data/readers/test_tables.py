import gzip
import json
import os
import shutil
import unicodedata

import pytest

from capsight.cli.main import main
from capsight.errors import CapsightError
from support import captions_by_image, inspected, write_image
from writers import CAPTIONS, ROWS, csv_text, write_images


@pytest.fixture
def saved(tmp_path):
    write_images(tmp_path / "pics")

    def save(text, name="data.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "above",
    [
        [("image", "caption")],
        [(" File Name ", "DESCRIPTION")],
        [("Bild", "Beschreibung")],
        [],
        [("Image captions, 2024; draft",), (), ("", ""), ("filepath", "title")],
        [("Name", "Ada"), ("Date", "May"), ("image", "text", "", "")],
        [("sep=;",), ("image", "caption")],
    ],
)
def test_titles_headers_and_separators(saved, delimiter, above):
    rows = [*above, *ROWS[:2], ("", ""), (), *above[-1:], *ROWS[2:]]
    found = inspected(saved(csv_text(rows, delimiter)))
    assert {s["image"]: s["captions"] for s in found["samples"]} == CAPTIONS
    assert found["problems"] == []


@pytest.mark.parametrize(
    ("text", "captions"),
    [
        ('image,caption\na.png,"Two\nlines"\n', ["Two\nlines"]),
        ('image, caption\na.png, "One, two" \n', ["One, two"]),
        ('image\tcaption\na.png\t"Stop" means stop\n', ['"Stop" means stop']),
        ('image\tcaption\na.png\t"Never closed\na.png\tNext\n', ['"Never closed', "Next"]),
        ("image_name| comment_number| comment\na.png| 0| One\na.png| 1| Two\n", ["One", "Two"]),
        ("image,caption_1,caption_2,caption_3\na.png,One,,Three\n", ["One", "Three"]),
        ("image,captions\na.png,\"['One', 'Two']\"\n", ["One", "Two"]),
        ("image,caption\na.png,[sic] or [not]\n", ["[sic] or [not]"]),
        (",id,title,caption,photo\n0,9,Not this,This,a.png\n", ["This"]),
        ("url,file,text\nhttp://127.0.0.1/a.png,a.png,Local\n", ["Local"]),
        ("image,stars,german\na.png,5,Hund\n", ["Hund"]),
        ("image,caption\na.png,=1+1\n", ["=1+1"]),
    ],
)
def test_cells_and_columns(saved, text, captions):
    assert captions_by_image(saved(text)) == {"a.png": captions}


@pytest.mark.parametrize(
    "name",
    [
        "pics\\007.png",
        "./pics/007.png",
        "007.png",
        "007",
        "007.PNG",
        "C:\\Users\\me\\pics\\007.png",
    ],
)
@pytest.mark.parametrize("images", [None, "pics"])
def test_an_image_is_found_as_it_was_meant(saved, tmp_path, name, images):
    write_image(tmp_path / "pics" / "7.png", size=(9, 9))
    found = inspected(saved(f"id,caption\n{name},Bond\n"), images=images and str(tmp_path / images))
    assert [(s["width"], s["captions"]) for s in found["samples"]] == [(20, ["Bond"])]


def test_accents_in_names_match_however_they_are_composed(saved, tmp_path):
    write_image(tmp_path / unicodedata.normalize("NFD", "café.png"))
    assert inspected(saved("image,caption\ncafé.png,Open\n"))["images"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,english,french\na.png,dog,chien\n", "english or french.*--caption-column"),
        ("image,text,description\na.png,x,y\n", "text or description"),
        ("left,right,caption\na.png,b.png,x\n", "left or right.*--image-column"),
        ("image,caption,split\na.png,x,fold3\n", "line 2: the split is 'fold3'"),
        ("image,caption\n", "no row in it names an image"),
        ("", "no row in it names an image"),
        ("image,caption\nb,x\n", r"could be .*b\.jpg or .*b\.png"),
    ],
)
def test_what_is_ambiguous_is_asked(saved, tmp_path, text, message):
    write_image(tmp_path / "pics" / "b.jpg")
    with pytest.raises(CapsightError, match=message):
        inspected(saved(text))


def test_columns_can_be_given(saved, capsys):
    path = saved("x,y,English,French,part\nb.png,a.png,dog,chien,val\nb.png,d.png,cat,chat,train\n")
    flags = ["--image-column", "y", "--caption-column", "french", "--split-column", "part"]
    assert main(["inspect", str(path), "--json", *flags]) == 0
    samples = json.loads(capsys.readouterr().out)["samples"]
    assert [(s["image"], s["captions"], s["split"]) for s in samples] == [
        ("d.png", ["chat"], "train"),
        ("a.png", ["chien"], "val"),
    ]
    with pytest.raises(CapsightError, match=r"no column Frnch\. Did you mean French"):
        inspected(path, image_column="y", caption_column="Frnch")


def test_every_bad_row_is_listed_with_its_line(saved, tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    rows = [
        'image,caption\na.png,"Fine\nindeed"',
        "a.png,",
        "b.png,  ",
        "gone.png,Lost",
        ",Nameless",
        "d.png,One, two",
        f"d.png,{'x' * 10_001}",
        '007.png,"Open',
        "007.png,Fine",
        "pipe.png,Never ends",
    ]
    found = inspected(saved("\n".join(rows)))
    assert (found["images"], found["captions"], found["skipped"]) == (2, 2, 7)
    assert sorted(
        line.removeprefix(f"{tmp_path}/data.csv, line ") for line in found["problems"]
    ) == [
        "10: a quote is not closed",
        f"12: pipe.png: it is not a plain file (as {tmp_path}/pipe.png)",
        "4: a.png has an empty caption",
        "5: b.png has an empty caption",
        f"6: gone.png: it does not exist (as {tmp_path}/gone.png)",
        "7: its image is empty",
        "8: d.png has 3 cells, not 2; put quotes around the caption",
        "9: d.png has a caption over the limit of 10,000 characters",
    ]


def test_json_lines_with_odd_records(saved):
    lines = [
        '{"image": "a.png", "caption": ["One", null, "half \\ud83d"]}',
        '{"image": "b.png", "caption": NaN}',
        '{"image": "d.png", "caption": 12},',
        "[1]",
        "[" * 100_000,
        '{"image": "007.png", "capt',
    ]
    found = inspected(saved("\n".join(lines), "data.jsonl"))
    assert {s["image"]: s["captions"] for s in found["samples"]} == {
        "a.png": ["One", "half ?"],
        "d.png": ["12"],
    }
    assert found["skipped"] == 4
    for cause in (
        "line 4: it is not a JSON object",
        "line 5: it is nested",
        "line 6: invalid JSON",
    ):
        assert cause in str(found["problems"])


def test_a_json_list_and_compressed_lines(saved, tmp_path):
    records = [{"image": name, "caption": text} for name, text in ROWS]
    lines = "\n".join(map(json.dumps, records))
    (tmp_path / "data.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    for path in (saved(json.dumps(records), "a.json"), saved(lines, "b.json"), "data.jsonl.gz"):
        assert captions_by_image(tmp_path / path) == CAPTIONS


def test_split_folders_and_files_that_compete(saved, tmp_path):
    for split in ("train", "validation"):
        write_image(tmp_path / "hub" / split / "0.png", size=(len(split), 4))
        saved(f"file_name,text\n0.png,{split}\n", f"hub/{split}/metadata.csv")
    samples = inspected(tmp_path / "hub")["samples"]
    assert [(s["split"], s["width"]) for s in samples] == [("train", 5), ("val", 10)]

    shutil.rmtree(tmp_path / "hub")
    saved("image,text\na.png,New\n", "festival.csv")
    saved("image,text\na.png,Old\n", "backup.csv")
    with pytest.raises(CapsightError, match=r"both backup\.csv and festival\.csv"):
        inspected(tmp_path)
    assert captions_by_image(tmp_path, files="festival.csv") == {"a.png": ["New"]}


def test_an_endless_line_is_refused(saved):
    with pytest.raises(CapsightError, match="line 2: over the limit"):
        inspected(saved("image,caption\n" + "x" * 18_000_000))


def test_a_caption_cannot_steer_the_terminal(saved, capsys):
    assert main(["inspect", str(saved("image,caption\na.png,\x1b[2Jx\n\x1b[1m.png,y\n"))]) == 0
    assert "\x1b" not in capsys.readouterr().out
