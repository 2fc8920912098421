"""No stage succeeds with other inputs than it read, and none loses its work for that."""

import shutil
import sys

import pytest

import capsight
from capsight.cli.main import main
from capsight.config.documents import read_document
from capsight.data.prepare import chunks
from capsight.data.shards import Shards
from capsight.evaluation.evaluator import Evaluator
from capsight.steps import prepare, tokenize
from capsight.training.loggers import ProgressLogger
from support import TINY, edit_params, run_stages, sh, write_image

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("stage inputs")]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    root = capsight.Workspace.create(tmp_path_factory.mktemp("inputs"), overrides=TINY).root
    run_stages(root, "generate", "prepare", "vocabulary", "tokenize")
    return root


@pytest.fixture
def root(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "copy"))
    return tmp_path / "copy"


@pytest.fixture
def stage(capsys):
    def run(*name, succeeds=True):
        capsys.readouterr()
        assert main(["stage", *name]) == (not succeeds)
        return capsys.readouterr().err

    return run


def meanwhile(patch, owner, name, act):
    plain = getattr(owner, name)
    patch.setattr(
        owner, name, lambda *arguments, **options: (plain(*arguments, **options), act())[0]
    )


def test_a_parameter_edited_during_training_fails_the_stage_and_keeps_the_model(root, stage):
    with pytest.MonkeyPatch.context() as patch:
        changes = {"optimizer.lr": 0.5, "runtime.workers": 0, "registry.name": "other"}
        meanwhile(patch, ProgressLogger, "log", lambda: edit_params(root, changes))
        assert "error: optimizer.lr in params.yaml changed" in stage("pretrain", succeeds=False)
    assert not (root / "artifacts/model").exists()
    edit_params(root, {"optimizer.lr": 0.008})
    assert "has finished already" in stage("pretrain")


def test_an_evaluations_outputs_wait_for_its_parameters_to_come_back(root, stage, corpus):
    corpus.bundle().save(root / "artifacts/model")
    with pytest.MonkeyPatch.context() as patch:
        meanwhile(
            patch,
            Evaluator,
            "evaluate",
            lambda: edit_params(root, {"evaluate.shapes.l2_grid": [9]}),
        )
        stage("evaluate", "captions")  # Another task's parameter is none of its business.
        edit_params(root, {"evaluate.shapes.l2_grid": [0.5]})
        assert "evaluate.shapes.l2_grid in" in stage("evaluate", "shapes", succeeds=False)
    assert not (root / "artifacts/evaluation/shapes.json").exists()
    edit_params(root, {"evaluate.shapes.l2_grid": [0.5]})
    assert "outputs are restored" in stage("evaluate", "shapes")
    assert read_document(root / "artifacts/evaluation/shapes.json")["l2"] == 0.5
    assert (root / "artifacts/evaluation/shapes/confusion.png").exists()
    assert not any((root / ".capsight/unrecorded").iterdir())


@pytest.mark.parametrize("is_deleted", [False, True])
def test_an_image_changed_during_prepare_is_packed_again_and_no_other_shard(
    root, stage, monkeypatch, is_deleted
):
    shutil.rmtree(root / "artifacts/prepared")
    monkeypatch.setattr(chunks, "IMAGES_PER_SHARD", 24)
    image = root / "data/scenes/captioned/train/000020.png"
    with pytest.MonkeyPatch.context() as patch:
        act = (lambda: image.unlink(missing_ok=True)) if is_deleted else lambda: write_image(image)
        meanwhile(patch, prepare, "write_data_report", act)
        assert "data/scenes/captioned changed while prepare ran" in stage("prepare", succeeds=False)
    assert not (root / "artifacts/prepared").exists()
    assert "34 images were packed by an earlier run" in stage("prepare")
    shards = Shards(root / "artifacts/prepared", "train")
    assert (len(shards), shards.image(20).size) == (
        (47, (48, 48)) if is_deleted else (48, (20, 12))
    )


def test_params_left_invalid_fail_the_stage_too(root, stage, monkeypatch):
    meanwhile(monkeypatch, tokenize, "tokenize", lambda: edit_params(root, {"trian": 1}))
    assert "now invalid" in stage("tokenize", succeeds=False)


def test_the_early_stages_do_not_wait_for_torch(root):
    edit_params(root, {"train.token_term": 1})
    program = """
import sys
from capsight.cli.main import main
assert [main(["stage", name]) for name in ("prepare", "vocabulary", "tokenize")] == [0] * 3
assert "torch" not in sys.modules
"""
    sh(sys.executable, "-c", program, cwd=root)
