"""`capsight init --data`, and what DVC then watches."""

import json
import os
import shutil

import pytest

import capsight
from capsight.cli.main import main
from capsight.config.loading import load_config
from capsight.data.shards import Shards
from capsight.data.text.tokenizer import Tokenizer
from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.runs.execution import executing
from capsight.pipeline.runs.submission import Snapshot, submit
from support import TINY, prepare_from, run_stages, serving_folder, set_flags, sh, write_image
from writers import CAPTIONED, table

SMALL = {k: v for k, v in TINY.items() if k.startswith(("train", "optimizer", "runtime"))} | {
    "model.backbone.name": "narrow_resnet8",
    "images.resolution": 16,
}


@pytest.fixture(scope="module")
def dvc_repository(tmp_path_factory):
    """Made once, since it takes longer than all the rest."""
    root = tmp_path_factory.mktemp("empty")
    sh("git", "init", "-q", cwd=root)
    sh("dvc", "init", cwd=root)
    return root


@pytest.mark.parametrize("name", CAPTIONED)
def test_every_format_gets_a_workspace_that_watches_all_of_it(
    tmp_path, monkeypatch, capsys, dvc_repository, name
):
    monkeypatch.chdir(tmp_path)
    path = CAPTIONED[name](tmp_path / "set").relative_to(tmp_path)
    shutil.copytree(dvc_repository, "model")
    assert main(["init", "model", "--data", str(path), "--preset", "small"]) == 0
    monkeypatch.chdir("model")
    for stage in ("prepare", "vocabulary", "tokenize"):
        assert main(["stage", stage]) == 0
    assert "Warning" not in capsys.readouterr().err
    counts = json.loads((tmp_path / "model/artifacts/prepare.json").read_text())
    assert (counts["problems"], counts["val_images"] > 0) == (0, True)


@pytest.mark.pipeline
def test_a_table_trains_and_a_changed_image_makes_it_stale(tmp_path):
    table(tmp_path)
    sh("capsight", "init", "model", "--data", "data.csv", *set_flags(SMALL), cwd=tmp_path)
    root = tmp_path / "model"
    assert load_config(root / "params.yaml").data.images == str(tmp_path / "images")
    sh("dvc", "repro", "pretrain", cwd=root)
    assert (root / "artifacts/model/bundle.json").exists()
    assert (root / "artifacts/data_report/report.html").exists()
    assert json.loads(sh("dvc", "status", "--json", "prepare", cwd=root).stdout) == {}
    write_image(tmp_path / "images" / "a.png", "blue")
    assert "prepare" in json.loads(sh("dvc", "status", "--json", "prepare", cwd=root).stdout)


@pytest.mark.pipeline
def test_a_url_is_prepared_again_only_when_it_changes(tmp_path):
    table(tmp_path / "set")
    root = tmp_path / "model"

    def prepares():
        return "Running stage 'prepare'" in sh("dvc", "repro", "prepare", cwd=root).output

    with serving_folder(tmp_path / "set") as url:
        sh("capsight", "init", root, "--data", f"{url}/data.csv", "--preset", "small", cwd=tmp_path)
        assert [prepares(), prepares()] == [True, False]
        write_image(tmp_path / "set/images/a.png", "blue", (30, 30))
        assert prepares()


def described(folder, caption, count=30):
    for n in range(count):
        write_image(folder / f"{n}.png", (n, 0, 0)).with_suffix(".txt").write_text(caption(n))
    return str(folder)


def test_long_captions_are_whole_and_no_image_is_flipped(tmp_path, dvc_repository):
    data = described(tmp_path / "set", lambda n: "der Hund sitzt links " * (n + 1))
    root = shutil.copytree(dvc_repository, tmp_path / "model")
    assert main(["init", str(root), "--data", data, "--preset", "small"]) == 0
    run_stages(root, "prepare", "vocabulary", "tokenize")
    tokens, tokenizer = (
        Shards(root / "artifacts/tokens", "train"),
        Tokenizer.load(root / "artifacts/vocabulary"),
    )
    kept = [tokenizer.decode(tokens.value(row, "tokens")[0]) for row in range(len(tokens))]
    assert kept == [
        text.lower() for text in Shards(root / "artifacts/prepared", "train").captions()
    ]
    transforms = load_config(root / "params.yaml").images.train_transforms
    assert transforms == ("random_resized_crop", "color_jitter", "normalize")


@pytest.mark.parametrize("caption", ["SKU-{}", "{}", "IMG_{}.jpg", "https://a.org/{}"])
def test_captions_that_describe_nothing_stop_prepare(tmp_path, caption):
    data = described(tmp_path / "set", lambda n: caption.format(1000 + n))
    with pytest.raises(CapsightError, match=r"describe no image.*code_captions"):
        prepare_from(data, tmp_path / "prepared", format="sidecars")
    assert not (tmp_path / "prepared").exists()
    counts = prepare_from(data, tmp_path / "prepared", format="sidecars", code_captions=True)
    assert counts["captions"] == 30


@pytest.mark.pipeline
def test_other_bytes_under_the_same_size_and_time_are_prepared(tmp_path):
    for n in range(12):
        path = write_image(tmp_path / f"set/{n}.bmp", (n, 0, 0))
        path.with_suffix(".txt").write_text(f"a shade of {n}")
    root = capsight.Workspace.create(tmp_path / "model", data=path.parent, presets="small").root
    paths, before = WorkspacePaths(root), path.stat()

    def by_capsight():
        with executing(submit(Snapshot.of(paths), {}), print) as execution:
            for stage in ("code", "prepare"):
                execution.ask(print, "reproduce", stage)
        return execution.run.paths.prepared

    def by_dvc():
        sh("dvc", "repro", "prepare", cwd=root)
        return paths.prepared

    for colour, prepare in zip(
        ("red", "blue", "green"), (by_dvc, by_capsight, by_dvc), strict=True
    ):
        os.utime(write_image(path, colour), ns=(before.st_atime_ns, before.st_mtime_ns))
        shards = Shards(prepare(), ["train", "val", "test"])
        assert path.read_bytes() in [shards.value(row, "image") for row in range(12)]
