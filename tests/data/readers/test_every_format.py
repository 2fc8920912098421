"""The same data gives the same result in every format, however it was saved, wherever it lies."""

import json
import shutil

import fsspec
import pytest

from capsight.cli.main import main
from capsight.config.sections.data import DataConfig
from capsight.data.io import json_files, locations
from capsight.data.prepare.source_paths import hashable
from capsight.data.readers import open_source
from capsight.errors import CapsightError
from support import SHARED, captions_by_image, inspected, serving_folder, write_image
from writers import CAPTIONED, CAPTIONS

CASES = {
    f"{folder.name}/{name}": case | {"path": folder / case["path"]}
    for folder in (SHARED / "inputs", SHARED / "inputs/from_other_tools")
    if (folder / "expected.json").exists()
    for name, case in json.loads((folder / "expected.json").read_text("utf-8")).items()
}


@pytest.mark.parametrize("name", CASES or ["absent"])
def test_files_as_users_bring_them(shared_data, name, capsys):
    case = dict(CASES[name])
    status = main(["inspect", str(case.pop("path")), "--json"])
    out, said = capsys.readouterr()
    mentions = case.pop("or_error_mentions", None)
    if status or "error_mentions" in case:
        assert status == 1
        assert all(word in said for word in case.get("error_mentions", mentions) or ["no error"]), (
            said
        )
        return
    found = json.loads(out)
    samples = found["samples"]
    found["texts"] = [text for sample in samples for text in sample["captions"]]
    found["sizes"] = [[sample["width"], sample["height"]] for sample in samples]
    found["labels"] = list({label for sample in samples for label in sample["labels"]})
    assert all(word in str(found["problems"]) for word in case.pop("problems_mention", []))
    assert samples[0]["grey_levels"] >= case.pop("grey_levels_at_least", 1)
    for key, right in case.items():
        assert (
            sorted(found[key]) == sorted(right) if isinstance(right, list) else found[key] == right
        )


@pytest.mark.parametrize("name", CAPTIONED)
def test_by_its_file_by_its_folder_and_inside_a_wrapper(tmp_path, name):
    path = CAPTIONED[name](tmp_path / "set")
    (tmp_path / "set" / ".DS_Store").write_text("litter")
    (tmp_path / "set" / "README.txt").write_text("About")
    (tmp_path / "set" / "scores.csv").write_text("epoch,loss\n1,0.5\n")
    for place in {path, tmp_path / "set", tmp_path}:
        found = inspected(place)
        assert (found["format"], found["problems"], found["objection"]) == (name, [], None)
        by_name = {s["image"].removeprefix("set/"): s["captions"] for s in found["samples"]}
        assert by_name == CAPTIONS


@pytest.mark.parametrize("name", CAPTIONED)
def test_behind_a_url(tmp_path, name):
    path = CAPTIONED[name](tmp_path / "my set").relative_to(tmp_path).as_posix()
    fsspec.filesystem("memory").put(str(tmp_path / "my set"), f"/{name}/my set", recursive=True)
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "my set")
    with serving_folder(tmp_path) as url:
        for place in (
            f"{url}/{path.replace(' ', '%20')}",
            f"{url}/my%20set/",
            f"memory://{name}/{path}",
            f"file://{tmp_path}/{path}",
            f"zip://my set::{archive}",
            f"{url}/all.zip",
            archive,
        ):
            found = captions_by_image(place).items()
            assert {key.removeprefix("my set/"): value for key, value in found} == CAPTIONS, place


@pytest.mark.parametrize("name", CAPTIONED)
def test_the_places_that_init_writes_give_the_same_reading(tmp_path, name):
    path = str(CAPTIONED[name](tmp_path / "set"))
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "set")
    for place in (path, archive):
        watched, config = hashable(place, DataConfig(), open_source(place, DataConfig()))
        assert captions_by_image(watched, files=config.files, images=config.images) == CAPTIONS


def test_a_url_that_cannot_be_read_is_explained(tmp_path):
    with serving_folder(tmp_path) as url, pytest.raises(CapsightError) as error:
        inspected(f"{url}/absent.csv?signature=secret")
    assert "absent.csv does not exist" in str(error.value)
    assert "secret" not in str(error.value)
    with pytest.raises(CapsightError, match="install the fsspec package"):
        inspected("nosuchprotocol://bucket/data")


@pytest.mark.parametrize("name", ["coco", "karpathy", "flickr", "csv", "jsonl"])
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n"),
        ("utf-16-be", "\n"),
        ("utf-32", "\n"),
        ("utf-8", "\r"),
    ],
)
def test_however_the_text_was_saved(tmp_path, monkeypatch, name, encoding, newline):
    # Characters and line endings then straddle the pieces in which a file is read.
    monkeypatch.setattr(locations, "_PIECE", 36)
    monkeypatch.setattr(json_files, "LARGEST_READ_WHOLE", 30)
    path = CAPTIONED[name](tmp_path)
    path.write_text(path.read_text("utf-8"), encoding=encoding, newline=newline)
    assert captions_by_image(path) == CAPTIONS


@pytest.mark.parametrize("name", ["coco", "karpathy", "flickr", "csv", "jsonl"])
@pytest.mark.parametrize(("encoding", "newline"), [("cp1252", "\r\n"), ("mac-roman", "\r")])
def test_what_windows_and_old_macs_save_is_read_in_every_format(tmp_path, name, encoding, newline):
    path = CAPTIONED[name](tmp_path)
    # By one ï alone, Western and Baltic text cannot be told apart.
    french = "Deux chiots naïfs près de la fenêtre et à côté du garçon"
    text = path.read_text("utf-8").replace("Two naïve puppies", french)
    path.write_text(text, encoding=encoding, newline=newline)
    assert captions_by_image(path) == CAPTIONS | {"007.png": [f"{french}; one ball"]}


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "кот"),
        ("cp1251", "собака на пляже"),
        ("cp1250", "mały kot śpi"),
        ("cp1254", "küçük köpek koşuyor"),
        ("cp1252", "ein Hund läuft über die Straße"),
        ("shift_jis", "ボールを追いかける犬"),
    ],
)
def test_a_code_page_is_detected_and_said_and_can_be_overruled(
    tmp_path, monkeypatch, capsys, encoding, text
):
    monkeypatch.setattr("capsight.utils.charsets._reported", set())
    write_image(tmp_path / "a.png")
    (tmp_path / "data.csv").write_text(f"image,text\na.png,{text}\n", encoding=encoding)
    assert captions_by_image(tmp_path / "data.csv") == {"a.png": [text]}
    assert capsys.readouterr().err.count("data.csv is not Unicode") == 1
    as_named = text.encode(encoding).decode("cp437")
    assert captions_by_image(tmp_path / "data.csv", encoding="cp437") == {"a.png": [as_named]}
    with pytest.raises(CapsightError, match=r"data\.csv, line 2: not valid utf-8.*--encoding"):
        inspected(tmp_path / "data.csv", encoding="utf-8")


def test_a_wrong_path_is_explained(tmp_path):
    with pytest.raises(CapsightError, match="does not hold captioned or labelled images"):
        inspected(tmp_path)
    for name, message in {
        "absent": "absent does not exist",
        "part-{0..1}.tar": r"part-0\.tar does not exist",
        "part-{0..1.tar": "brace is not closed",
        write_image(tmp_path / "a.png"): "no dataset that capsight knows",
    }.items():
        with pytest.raises(CapsightError, match=message):
            inspected(tmp_path / name)


@pytest.mark.parametrize(("name", "train", "val"), [("flickr8k", 5997, 1000), ("coco", 50, 50)])
def test_real_datasets(shared_data, name, train, val):
    found = inspected(shared_data / name)
    assert (found["splits"], found["skipped"]) == ({"train": train, "val": val}, 0)
    assert found["captions"] >= 5 * (train + val)
