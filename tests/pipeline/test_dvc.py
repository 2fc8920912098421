"""`dvc repro` in a clone of this repository, with no server, and the record that it leaves."""

import json
import re
import sys

import numpy as np
import pytest
from mlflow import MlflowClient

import capsight
from capsight.config.documents import flatten, read_document
from capsight.config.params_writer import render_params
from capsight.data.text.tokenizer import Tokenizer
from support import commit_all, copy_checkout, sh, tiny_config

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("dvc")]
CANDIDATE = "models:/capsight@candidate"


def set_params(root, overrides=None):
    (root / "params.yaml").write_text(render_params(tiny_config(overrides)))


def repro(root, *arguments):
    """The stages that really ran."""
    done = sh("dvc", "repro", *arguments, cwd=root, env=SYSTEM_METRICS_AT_ONCE)
    return set(re.findall(r"Running stage '(.*)':", done.output)) - {"code"}


def store(root):
    return MlflowClient(f"sqlite:///{root}/mlflow.db")


def runs(root):
    return store(root).search_runs([store(root).get_experiment_by_name("capsight").experiment_id])


def versions(root):
    return store(root).search_model_versions("name = 'capsight'")


def candidate(root):
    return store(root).get_model_version_by_alias("capsight", "candidate")


SYSTEM_METRICS_AT_ONCE = {"MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL": "0.1"}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    root = copy_checkout(tmp_path_factory.mktemp("a clone", numbered=False))
    set_params(root)
    commit_all(root)
    assert repro(root) == {
        *("generate@scenes", "prepare", "vocabulary", "tokenize", "pretrain"),
        *("evaluate@captions", "evaluate@shapes", "register"),
    }
    commit_all(root)
    return root


@pytest.fixture
def root(clone):
    """Each test finds the clone as its first run left it, but for MLflow's store."""
    yield clone
    if sh("git", "status", "--porcelain", cwd=clone).stdout:
        set_params(clone)
        repro(clone)
        commit_all(clone)


def test_a_second_call_and_runtime_settings_rerun_nothing(root):
    assert repro(root) == set()
    set_params(root, {"runtime": {"workers": 1, "log_every": 1, "eval_batch_size": 2}})
    assert repro(root) == set()


def test_mlflow_holds_the_whole_record_in_one_run(root):
    client, version = store(root), candidate(root)
    run = client.get_run(version.run_id)
    assert run.info.status == "FINISHED"
    logged = client.get_logged_model(version.source.removeprefix("models:/"))
    assert (logged.experiment_id, logged.source_run_id, str(logged.status), logged.params) == (
        run.info.experiment_id,
        run.info.run_id,
        "READY",
        run.data.params,
    )
    settings = flatten(tiny_config().model_dump(mode="json", exclude={"registry", "promotion"}))
    assert set(settings) - set(run.data.params) - set(run.data.tags) <= {"format_version"}
    assert run.data.params["optimizer.lr"] == "0.008"

    for name in ("train/loss", "train/images_per_second", "lr/backbone", "lr/head"):
        assert [m.step for m in client.get_metric_history(run.info.run_id, name)] == [1, 2, 4, 6]
    metrics = run.data.metrics
    assert metrics["eval/captions/loss"] == pytest.approx(metrics["val/loss"], rel=1e-4)
    assert {"eval/captions/cider_d", "eval/shapes/top1", "eval/shapes/top1_untrained"} < set(
        metrics
    )
    assert "system/cpu_utilization_percentage" in metrics
    files = {file.path for file in client.list_artifacts(run.info.run_id, "eval/captions")}
    assert {"eval/captions/samples.png", "eval/captions/samples.html"} < files

    commit, stages = (
        run.data.tags["mlflow.source.git.commit"],
        read_document(root / "dvc.lock")["stages"],
    )
    assert sh("git", "show", f"{commit}:params.yaml", cwd=root).stdout == render_params(
        tiny_config()
    )
    assert run.data.tags["git.uncommitted"] == "nothing"
    assert run.data.tags["data.source.md5"] == stages["prepare"]["deps"][-1]["md5"]
    assert version.tags["data.tokens.md5"] == stages["tokenize"]["outs"][0]["md5"]
    assert run.data.tags["data.eval.shapes.md5"] == stages["evaluate@shapes"]["deps"][-1]["md5"]


def test_scores_are_linked_to_the_logged_model_and_to_their_datasets(root):
    client, version = store(root), candidate(root)
    run, hashes = client.get_run(version.run_id), {}
    for name in ("prepared", "eval.shapes"):
        hashes[name] = run.data.tags[f"data.{name}.md5"].removesuffix(".dir")
    inputs = {
        (item.dataset.name, item.dataset.digest, item.tags[0].value)
        for item in run.inputs.dataset_inputs
    }
    assert inputs == {
        ("data/scenes/captioned", hashes["prepared"], "training"),
        ("data/scenes/captioned (val)", hashes["prepared"], "evaluation"),
        ("data/scenes/labelled (test)", hashes["eval.shapes"], "evaluation"),
    }
    top1 = run.data.metrics["eval/shapes/top1"]

    def scoring_it_on(name):
        wanted = f"metrics.`eval/shapes/top1` = {top1}"
        found = client.search_logged_models(["1"], wanted, [{"dataset_name": name}])
        return [item.model_uri for item in found]

    assert scoring_it_on("data/scenes/labelled (test)") == [version.source]
    assert scoring_it_on("data/scenes/captioned (val)") == []


def test_the_candidate_captions_and_embeds(root, monkeypatch):
    monkeypatch.chdir(root / "data")
    images = sorted((root / "data/scenes/captioned/val").iterdir())
    model = capsight.load(CANDIDATE)
    predictions = json.loads((root / "artifacts/evaluation/captions/predictions.json").read_text())
    assert model.caption(images) == [entry["caption"] for entry in predictions]
    local = capsight.load(root / "artifacts/model")
    np.testing.assert_array_equal(model.embed(images), local.embed(images))
    with pytest.raises(capsight.CapsightError, match="champion"):
        capsight.load("models:/capsight@champion")

    program = f"""
import json, pathlib, sys, mlflow, pandas
model = mlflow.pyfunc.load_model({CANDIDATE!r})
out = model.predict(pandas.DataFrame({{"image": [pathlib.Path(sys.argv[1]).read_bytes()]}}))
names = model.metadata.signature.outputs.input_names()
print(json.dumps([names, out.caption[0], out.embedding[0].tolist()]))
"""
    done = sh(sys.executable, "-c", program, images[0], cwd=root)
    names, caption, embedding = json.loads(done.stdout)
    assert (names, caption) == (["caption", "log_prob", "embedding"], predictions[0]["caption"])
    np.testing.assert_allclose(embedding, local.embed(images[0])[0], atol=1e-5)


def test_metrics_and_plots(root):
    metrics = json.loads(sh("dvc", "metrics", "show", "--json", cwd=root).stdout)[""]["data"]
    assert metrics["artifacts/prepare.json"]["data"]["train_images"] == 48
    assert "cider_d" in metrics["artifacts/evaluation/captions.json"]["data"]
    plots = json.loads(sh("dvc", "plots", "show", "--json", cwd=root).stdout)
    assert "errors" not in plots
    assert set(plots["data"]) == {
        *("loss", "learning_rate", "throughput", "artifacts/evaluation/captions/samples.png")
    }


def test_a_probe_setting_reruns_the_probe_alone_and_makes_no_duplicate(root):
    before = (len(runs(root)), len(versions(root)), candidate(root).version)
    set_params(root, {"evaluate.shapes.l2_grid": [0.5]})
    assert repro(root) == {"evaluate@shapes", "register"}
    assert (len(runs(root)), len(versions(root)), candidate(root).version) == before
    run = store(root).get_run(candidate(root).run_id)
    assert run.data.metrics["eval/shapes/l2"] == 0.5
    assert run.data.tags["evaluate.shapes.l2_grid"] == "[0.5]"


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        ({"vocabulary.pieces": 80}, {"vocabulary"}),
        ({"tokenize.max_length": 20}, {"tokenize", "pretrain"}),
        ({"optimizer.lr": 0.5}, {"pretrain"}),
        ({"registry.name": "other"}, {"register"}),
    ],
)
def test_a_parameter_belongs_to_its_own_stages(root, change, stale):
    set_params(root, change)
    status = json.loads(sh("dvc", "status", "--json", cwd=root).stdout)
    set_params(root)
    assert set(status) - {"code"} == stale


def test_a_new_vocabulary_size_is_not_answered_from_the_run_cache(root):
    set_params(root, {"vocabulary.pieces": 80})
    assert repro(root, "vocabulary") == {"vocabulary"}
    assert len(Tokenizer.load(root / "artifacts/vocabulary")) == 80


def test_an_experiment_is_a_new_run_and_version_and_going_back_moves_the_alias(root):
    first, counts = candidate(root), (len(runs(root)), len(versions(root)))
    sh("dvc", "exp", "run", "-n", "slower", "-S", "optimizer.lr=1e-3", cwd=root)
    run = store(root).get_run(candidate(root).run_id)
    assert (run.info.run_name, run.data.params["optimizer.lr"]) == ("slower", "0.001")
    assert run.data.tags["git.uncommitted"] == "params.yaml"

    set_params(root)
    assert repro(root) == {"register"}
    assert candidate(root).version == first.version
    assert (len(runs(root)), len(versions(root))) == (counts[0] + 1, counts[1] + 1)


def test_a_colleague_pulls_the_model_and_gets_its_record_without_training(root, tmp_path):
    remote = ("dvc", "remote", "add", "--local", "--default", "team", tmp_path / "remote")
    sh(*remote, cwd=root)
    sh("dvc", "push", cwd=root)
    theirs = tmp_path / "theirs"
    # Through a server's repository, which has no store for the clone to begin with.
    sh("git", "clone", "-q", "--bare", root, "server.git", cwd=tmp_path)
    sh("git", "clone", "-q", "server.git", theirs, cwd=tmp_path)
    sh(*remote, cwd=theirs)
    sh("dvc", "pull", cwd=theirs)
    assert repro(theirs) == {"register"}
    assert repro(theirs, "--force", "--single-item", "register") == {"register"}

    (replayed,), original = runs(theirs), store(root).get_run(candidate(root).run_id)
    assert replayed.data.params == original.data.params
    trained = {k: v for k, v in original.data.metrics.items() if not k.startswith("system/")}
    assert replayed.data.metrics == trained
    assert [v.tags["bundle_sha256"] for v in versions(theirs)] == [
        candidate(root).tags["bundle_sha256"]
    ]
