"""The example package, installed as a user's own would be."""

import json
import re
import shutil
import sys
from functools import partial

import pytest
import torch
from mlflow import MlflowClient

import capsight
from attempts import Run, on_ranks
from capsight import plugins
from capsight.cli.main import main
from capsight.config.documents import read_document
from capsight.config.sections.runtime import RuntimeConfig
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.golden_outputs import golden_outputs
from capsight.training.distributed.launcher import run_locally
from support import CHECKOUT, FIXTURES, TINY, run_stages, set_flags, sh, tiny_config

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("plugins")]

REGISTRIES = (plugins.BACKBONES, plugins.OBJECTIVES, plugins.READERS, plugins.TASKS)
MODEL = {"objective": "word_contrast", "backbone": {"name": "patches", "settings": {"width": 24}}}


def look_again():
    for registry in REGISTRIES:
        vars(registry).pop("installed", None)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(CHECKOUT / "examples/plugin", folder / "source")
    options = ("--no-deps", "--no-build-isolation", "--target", folder / "site")
    sh(sys.executable, "-m", "pip", "install", *options, source, cwd=folder)
    return folder / "site"


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    look_again()
    yield
    look_again()


def test_one_of_each_kind_goes_from_files_to_a_champion(installed, corpus, tmp_path):
    shards = corpus.shards("train")
    (photos := tmp_path / "photos").mkdir()
    for row in range(len(shards)):
        name = shards.value(row, "captions")[0].replace(" ", "+")
        shards.image(row).save(photos / f"{row}__{name}.png")
    task = {"kind": "neighbour_rank", "data": str(corpus.folder / "labelled"), "norm": 1}
    settings = {k: v for k, v in TINY.items() if k.startswith(("optimizer", "runtime"))} | {
        "data.settings.space": "+",
        "data.format": "named_files",
        "images.resolution": 32,
        "model": MODEL,
        "train": {"steps": 40, "batch_size": 8, "micro_batch_size": 4},
        "evaluate.near": task,
    }
    workspace = capsight.Workspace.create(tmp_path / "model", data=photos, overrides=settings)
    params = read_document(workspace.root / "params.yaml")
    assert params["model"]["backbone"]["settings"] == {"patch": 8, "width": 24}
    assert params["model"]["settings"] == {"temperature": 0.1}
    stages = ("prepare", "vocabulary", "tokenize", "pretrain", "evaluate captions", "evaluate near")
    run_stages(workspace.root, *stages, "register")

    client = MlflowClient(f"sqlite:///{workspace.root}/mlflow.db")
    version = client.get_model_version("capsight", 1)
    first, *_, last = client.get_metric_history(version.run_id, "val/loss")
    assert last.value < first.value
    assert "near, median rank" in version.description
    assert "near, median rank" in workspace.compare().table
    assert workspace.load("models:/capsight/1").embed(photos).shape == (len(shards), 24)
    gates = {gate["gate"] for gate in workspace.promote().gates if gate["passed"]}
    assert gates == {
        "artifact",
        "eval/captions/loss",
        "eval/captions/loss_baseline",
        "eval/near/median_rank",
    }
    (requirements,) = workspace.root.glob("mlruns/**/requirements.txt")
    assert "capsight-example==0.1.0" in requirements.read_text()


@pytest.mark.slow
def test_a_changed_plugin_makes_its_own_stages_stale_and_says_why(site, tmp_path, corpus):
    found = shutil.copytree(site, tmp_path / "site")
    path, root = {"PYTHONPATH": str(found)}, tmp_path / "workspace"
    task = {"kind": "neighbour_rank", "data": "data/scenes/labelled"}
    settings = TINY | {"evaluate": {"shapes": None, "captions": None, "near": task}}
    sh("capsight", "init", root, *set_flags(settings), cwd=tmp_path, env=path)

    def ran_after_adding(line, file, *command):
        with (found / "capsight_example" / file).open("a") as source:
            print(line, file=source)
        said = sh(*command, cwd=root, env=path).output
        return set(re.findall(r"Running stage '(.*)':", said)) - {"code", "register"}, said

    assert "pretrain" in ran_after_adding("", "task.py", "capsight", "run")[0]
    assert ran_after_adding("# A comment.", "task.py", "dvc", "repro")[0] == set()
    assert ran_after_adding("UNUSED = 1", "backbone.py", "dvc", "repro")[0] == set()
    why = "evaluate@near is stale: the code of the task neighbour_rank of capsight-example"
    signature = (root / "artifacts/evaluation/near/signature.txt").read_text()
    stages, said = ran_after_adding("LIMIT = 1", "task.py", "dvc", "repro")
    assert (stages, why in said) == ({"evaluate@near"}, True)
    assert (root / "artifacts/evaluation/near/signature.txt").read_text() != signature


def test_a_plugins_format_is_recognised(installed, corpus, tmp_path, capsys):
    for number, image in enumerate(corpus.val_images()):
        shutil.copy(image, tmp_path / f"{number}__a-red-kite.png")
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["format"], found["samples"][0]["captions"]) == ("named_files", ["a red kite"])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"model.backbone.settings.widht": 1}, "backbone.settings.widht. Did you mean width"),
        ({"model.settings.temperature": 0}, "model.settings.temperature cannot be 0"),
        ({"data.format": "named_files", "data.settings.space": 1}, "settings.space is read as"),
        ({"evaluate.a": {"kind": "neighbour_rank", "data": "x", "norm": "a"}}, "a.norm cannot be"),
        ({"model.objective": "captioning", "model.settings.a": 1}, "settings.a. Remove it"),
    ],
)
def test_settings_are_typed(installed, mistake, message):
    with pytest.raises(CapsightError, match=message):
        tiny_config({"model": MODEL}, mistake)


def test_settings_leave_with_their_plugin(installed):
    back = {"model": {"objective": "bicaptioning", "backbone.name": "narrow_resnet8"}}
    assert tiny_config({"model": MODEL}, back) == tiny_config()


def test_a_bundle_says_which_plugin_it_lacks_and_imports_nothing(installed, corpus, site, tmp_path):
    corpus.bundle(tiny_config({"model": MODEL})).save(tmp_path / "bundle")
    assert Bundle.load(tmp_path / "bundle").network.feature_size == 24
    sys.path.remove(str(site))
    look_again()
    with pytest.raises(
        CapsightError, match=r"backbone patches.*install the package capsight-example"
    ):
        capsight.load(tmp_path / "bundle")

    (tmp_path / "named.py").write_text("raise SystemExit('imported')")
    sys.path.insert(0, str(tmp_path))
    header = (tmp_path / "bundle/bundle.json").read_text()
    for name in ("named", "named:Thing"):
        text = re.sub("patches|word_contrast|capsight-example", name, header)
        (tmp_path / "bundle/bundle.json").write_text(text)
        with pytest.raises(CapsightError, match="install the package"):
            capsight.load(tmp_path / "bundle")


def test_a_stored_bundle_of_version_3_gives_its_outputs(installed):
    folder = FIXTURES / "formats_with_plugins/3"
    expected = json.loads((folder / "golden_outputs.json").read_text())
    assert read_document(folder / "bundle/bundle.json")["format_version"] == 3
    assert golden_outputs(Bundle.load(folder / "bundle")) == pytest.approx(expected, rel=1e-4)


def test_a_whole_batch_loss_is_the_same_for_any_micro_batches_and_ranks(
    installed, corpus, tmp_path, site, monkeypatch
):
    base = {
        "model": MODEL,
        "optimizer": {"name": "sgd", "lr": 0.02, "backbone_lr": 0.02},
        "train.steps": 5,
    }
    whole, split, shared = (
        Run.on(
            corpus,
            tmp_path,
            str(size),
            base | {"train.micro_batch_size": size, "runtime.eval_batch_size": size},
        )
        for size in (10, 4, 3)
    )
    on_ranks([(whole, None, None), (split, None, None)], print)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tests"), prepend=":")
    run_locally(partial(on_ranks, [(shared, None, None)]), RuntimeConfig(device="cpu"), 2)
    for run in (split, shared):
        torch.testing.assert_close(run.tensors(), whole.tensors(), rtol=1e-4, atol=1e-5)
        assert run.points() == [(*key, pytest.approx(v, rel=1e-4)) for *key, v in whole.points()]


def test_the_manuals_family_trains_and_classifies(corpus, monkeypatch, tmp_path):
    manual, defined = (CHECKOUT / "docs/development.md").read_text(), {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], defined)
    monkeypatch.setitem(globals(), "Prototypes", defined["Prototypes"])
    monkeypatch.setitem(plugins.OBJECTIVES.built_in, "prototypes", f"{__name__}:Prototypes")
    data = corpus.folder / "labelled"
    settings = {"model.objective": "prototypes", "train": {"epochs": 2, "batch_size": 10}}
    capsight.Workspace.create(tmp_path, presets=["small_supervised"], data=data, overrides=settings)
    monkeypatch.chdir(tmp_path)
    for stage in ("prepare", "vocabulary", "tokenize", "pretrain"):
        assert main(["stage", stage]) == 0
    assert not list(tmp_path.glob("artifacts/*/tokenizer.model"))

    model, images = capsight.load("artifacts/model"), sorted(data.glob("test/*/*.png"))
    prototypes = Bundle.load(tmp_path / "artifacts/model").network.prototypes.weight.detach()
    nearest = torch.tensor(model.embed(images)) @ torch.nn.functional.normalize(prototypes).T
    classes = sorted({image.parent.name for image in images})
    assert model.classify(images) == [classes[n] for n in nearest.argmax(1)]
    with pytest.raises(CapsightError, match="trained by prototypes, so it writes no captions"):
        model.caption(images)
