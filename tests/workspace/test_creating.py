import pytest

from capsight.api import creation
from capsight.cli.main import main
from capsight.config.loading import config_from_presets, load_config
from capsight.config.params_writer import render_params
from capsight.config.preset_files import preset_overrides
from capsight.data.text.tokenizer import Tokenizer
from capsight.pipeline.dvc.pipeline_file import render_pipeline
from capsight.workspace.scaffold import template
from support import CHECKOUT, run_stages, sh, write_image
from writers import write_tree


def test_the_checkout_is_the_default_workspace():
    config = config_from_presets(["scenes"])
    assert (CHECKOUT / "prefect.yaml").read_bytes() == template("prefect.yaml")
    assert (CHECKOUT / "dvc.yaml").read_text() == render_pipeline(config)
    committed = sh("git", "show", ":params.yaml", cwd=CHECKOUT).stdout
    assert committed == render_params(config, preset_overrides("scenes"))


def test_help_does_not_import_torch(tmp_path):
    done = sh("capsight", "--help", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Usage: capsight" in done.stdout
    assert "capsight.cli.main" in done.stderr
    assert "torch" not in done.stderr


def test_init_commits_its_own_files_only_and_never_overwrites(tmp_path, corpus, capsys):
    (tmp_path / "models.py").write_text("mine = True\n")
    (tmp_path / ".gitignore").write_text("secrets")
    data, probe = corpus.folder / "captioned", corpus.folder / "labelled"
    assert main(["init", str(tmp_path), "--data", str(data), "--probe", str(probe)]) == 0
    assert sh("git", "status", "--porcelain", cwd=tmp_path).stdout == "?? models.py\n"
    assert (tmp_path / ".gitignore").read_text().startswith("secrets\n/")
    assert sh("dvc", "config", "core.analytics", cwd=tmp_path).stdout == "false\n"
    config = load_config(tmp_path / "params.yaml")
    assert (config.generate, config.data.path) == ({}, str(data))
    assert config.evaluate["probe"].data == str(probe)

    assert main(["init", str(tmp_path)]) == 1
    assert "exists already" in capsys.readouterr().err
    assert load_config(tmp_path / "params.yaml") == config


def test_init_inside_a_repository_commits_nothing(tmp_path):
    sh("git", "init", "-q", cwd=tmp_path)
    assert main(["init", str(tmp_path / "inner")]) == 0
    assert (tmp_path / "inner" / ".dvc").is_dir()
    assert not (tmp_path / "inner" / ".git").exists()
    assert sh("git", "rev-list", "--all", cwd=tmp_path).stdout == ""


def test_the_flickr8k_preset_finds_cifar_beside_the_data(tmp_path, shared_data):
    data = str(shared_data / "flickr8k")
    assert main(["init", str(tmp_path), "--preset", "flickr8k", "--data", data]) == 0
    probe = load_config(tmp_path / "params.yaml").evaluate["cifar10"]
    assert probe.data == str(shared_data / "cifar10.tar.gz")


@pytest.mark.parametrize(
    "flags",
    [("--data", "absent"), ("--probe", "absent"), ("--preset", "absent"), ("--set", "absent=1")],
)
def test_a_refused_init_leaves_nothing(tmp_path, capsys, flags):
    assert main(["init", str(tmp_path / "new"), *flags]) == 1
    assert "absent" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_data_that_holds_the_workspace_is_refused(corpus, capsys):
    data = corpus.folder / "captioned"
    assert main(["init", str(data / "inside"), "--data", str(data)]) == 1
    assert "holds the workspace" in capsys.readouterr().err
    assert not (data / "inside").exists()


@pytest.mark.parametrize(("backbone_only", "width"), [("false", 64), ("true", 192)])
def test_a_new_head_and_an_objective_come_from_the_presets(tmp_path, corpus, backbone_only, width):
    corpus.bundle().save(tmp_path / "start")
    flags = ["--preset", "small", "--preset", "masked_lm", "--start-from", str(tmp_path / "start")]
    flags += ["--set", f"start_from.backbone_only={backbone_only}"]
    assert main(["init", str(tmp_path), *flags]) == 0
    model = load_config(tmp_path / "params.yaml").model
    assert (model.objective, model.backbone.name) == ("masked_lm", "narrow_resnet8")
    assert model.head.width == width


def test_the_fast_preset_gets_a_vocabulary_that_fits(tmp_path, corpus):
    data = str(corpus.folder / "captioned")
    assert main(["init", str(tmp_path), "--preset", "fast", "--data", data]) == 0
    config, small = load_config(tmp_path / "params.yaml"), config_from_presets(["small"])
    assert config.vocabulary.pieces < 200 < small.vocabulary.pieces
    assert (config.model.backbone, config.train.token_term) == (small.model.backbone, 1)


def test_the_vocabulary_fits_whatever_images_turn_out_to_be_unusable(tmp_path):
    rows = [f"{n}.png,a picture with the number {n}" for n in range(40)]
    rows += [f"{name}.png,quixotic zebras juggling {name} wombats" for name in ("gone", "cut")]
    files = [
        *(f"{n}.png" for n in range(40)),
        ("cut.png", "x"),
        ("x.csv", "\n".join(["image,text", *rows])),
    ]
    data = write_tree(tmp_path / "set", files)
    root = tmp_path / "new"
    assert main(["init", str(root), "--data", str(data), "--preset", "small"]) == 0
    run_stages(root, "prepare", "vocabulary")
    pieces = load_config(root / "params.yaml").vocabulary.pieces
    assert len(Tokenizer.load(root / "artifacts/vocabulary")) == pieces


def test_one_table_gives_the_captions_and_the_probe(tmp_path, capsys):
    rows = (f"{n}.png,A picture of number {n},One more picture of {n},{n % 2}" for n in range(20))
    files = [*(f"{n}.png" for n in range(20)), ("x.csv", "\n".join(["image,en,de,odd", *rows]))]
    table = str(write_tree(tmp_path / "set", files) / "x.csv")
    flags = ["--data", table, "--probe", table, "--caption-column", "en", "--label-column", "odd"]
    assert main(["init", str(tmp_path / "new"), *flags]) == 0
    assert "For the probe, found 2 classes" in capsys.readouterr().out
    assert load_config(tmp_path / "new/params.yaml").evaluate["probe"].reading.label_column == "odd"


@pytest.mark.pipeline
def test_prepare_says_when_another_reading_makes_later_stages_stale(tmp_path):
    rows = (f"{n}.png,web_{n},A picture of number {n}" for n in range(20))
    files = [*(f"{n}.png" for n in range(20)), ("x.csv", "\n".join(["image,key,text", *rows]))]
    data, root = write_tree(tmp_path / "set", files), tmp_path / "new"
    flags = ["--caption-column", "key", "--preset", "small", "--set", "data.code_captions=true"]
    assert main(["init", str(root), "--data", str(data), *flags]) == 0
    first = sh("dvc", "repro", "prepare", cwd=root).output
    assert ("look like ids" in first, "stale" in first) == (True, False)
    assert "look like ids" in (root / "artifacts/data_report/report.html").read_text()
    assert "stale" not in sh("dvc", "repro", "--force", "prepare", cwd=root).output
    params = root / "params.yaml"
    params.write_text(params.read_text().replace("caption_column: key", "caption_column: null"))
    assert (
        "later stages are stale: its samples are others"
        in sh("dvc", "repro", "prepare", cwd=root).output
    )


@pytest.mark.parametrize(
    ("size", "given", "stored"),
    [
        ((300, 200), {}, 128),
        ((300, 190), {}, None),
        ((900, 700), {"images.resolution": 224, "images.min_crop_area": 0.25}, 448),
        ((640, 480), {"images.resolution": 224, "images.min_crop_area": 0.25}, None),
        ((300, 200), {"data.shrink_to": None}, None),
        ((300, 200), {"model.backbone.frozen": True}, None),
    ],
)
def test_images_much_larger_than_the_models_are_stored_smaller(
    tmp_path, monkeypatch, size, given, stored
):
    for number in range(6):
        write_image(tmp_path / f"data/{'ab'[number % 2]}/{number}.jpg", (number * 40, 0, 0), size)
    made = []
    monkeypatch.setattr(creation, "create_workspace", lambda _, config, *rest: made.append(config))
    creation.create(
        str(tmp_path / "ws"), [], given, print, str(tmp_path / "data"), None, None, None
    )
    assert made[0].data.shrink_to == stored


@pytest.mark.parametrize("version", ["", "format_version: 2\n"])
def test_a_short_config_file_changes_only_its_keys_in_a_preset(tmp_path, version):
    (file := tmp_path / "seed.yaml").write_text(f"{version}train: {{seed: 3}}")
    assert main(["init", str(tmp_path / "ws"), "--preset", "scenes", "--config", str(file)]) == 0
    config = load_config(tmp_path / "ws/params.yaml")
    changes = {"train.seed": 3, "registry.project": config.registry.project}
    assert config == config_from_presets(["scenes"], changes)
