"""Compare, promote, roll back, trace and serve, on a real store."""

import base64
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from mlflow.utils.file_utils import local_file_uri_to_path

import capsight
from capsight.cli.main import main
from capsight.config.loading import load_config
from capsight.release.champions import audit_trail
from capsight.utils.files import folder_digest
from support import CHECKOUT, TINY, commit_all, edit_params, set_flags, sh

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("releasing")]
MARKUP = "<script>$x|"
# Versions 1 to 4: poor; a checkpoint of the good one; good; good again, but barely otherwise.
POOR, CHECKPOINT, GOOD, TWIN = (f"models:/capsight/{number}" for number in (1, 2, 3, 4))
TRAIN_ALL = """
import json, os, sys
from pathlib import Path
from capsight.cli.main import main
from support import edit_params
import shutil
saved = Path("params.yaml").read_bytes()

for stage in ("generate", "prepare", "vocabulary", "tokenize"):
    assert main(["stage", stage]) == 0
for name, overrides in json.loads(sys.argv[1]).items():
    os.environ["DVC_EXP_NAME"] = name
    shutil.rmtree("artifacts/training", ignore_errors=True)
    edit_params(Path(), overrides)
    for stage in (["pretrain"], ["evaluate", "captions"], ["register"]):
        assert main(["stage", *stage]) == 0
    Path("params.yaml").write_bytes(saved)
"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    root = tmp_path_factory.mktemp("a registry", numbered=False)
    # With fewer, whether the good model is shown to beat the poor one depends on the CPU.
    settings = {"evaluate.shapes": None, "generate.scenes.val_images": 40}
    sh("capsight", "init", *set_flags(TINY | settings), cwd=root)
    (root / "notes.txt").write_bytes(b"as committed\r\n")
    (root / "unrelated.txt").write_text("nothing yet")
    stage = "  notes: {cmd: cat notes.txt, deps: [notes.txt]}\nplots:"
    (root / "dvc.yaml").write_text((root / "dvc.yaml").read_text().replace("plots:", stage))
    commit_all(root)
    (root / "notes.txt").write_text("as trained, with a-secret-value  \n\n")
    (root / "unrelated.txt").write_text("a key that no variable names")
    runs = {
        "poor": {"train.steps": 2},
        MARKUP: {"train.steps": 40, "train.checkpoint_every": 20, "runtime.validate_every": 20},
        "twin": {"train.steps": 40, "optimizer.weight_decay": 0.0501},
    }
    # In one process, since a stage takes longer to start than to run.
    sh(
        sys.executable,
        "-c",
        TRAIN_ALL,
        json.dumps(runs),
        cwd=root,
        env={"MY_TOKEN": "a-secret-value", "PYTHONPATH": str(CHECKOUT / "tests")},
    )
    return root


@pytest.fixture
def store(workspace, monkeypatch):
    """With no champion, and the workspace's files as they were."""
    monkeypatch.chdir(workspace)
    saved = {name: (workspace / name).read_bytes() for name in ("params.yaml",)}
    client = MlflowClient(f"sqlite:///{workspace}/mlflow.db")
    tags = {v.version: v.tags for v in client.search_model_versions()}
    yield client
    for name, content in saved.items():
        (workspace / name).write_bytes(content)
    client.delete_registered_model_alias("capsight", "champion")
    client.delete_registered_model_tag("capsight", "champions")
    for version in client.search_model_versions():
        for key in version.tags.keys() - tags[version.version].keys():
            client.delete_model_version_tag("capsight", version.version, key)
        for key, value in tags[version.version].items() - version.tags.items():
            client.set_model_version_tag("capsight", version.version, key, value)


@pytest.fixture
def call(capsys, store):
    def run(*arguments, succeeds=True):
        status = main([*arguments, "--json"])
        out, run.said = capsys.readouterr()
        assert (status == 0) == succeeds, out + run.said
        return json.loads(out) if out else None

    return run


def champion(store):
    return store.get_registered_model("capsight").aliases.get("champion")


def trail(store, number):
    return audit_trail(store.get_model_version("capsight", number))


def test_promote_refuse_force_and_roll_back(call, store):
    assert call("promote", POOR, "--dry-run")["decision"] == "would be promoted"
    assert (champion(store), trail(store, 1)) == (None, [])
    assert [call("promote", model)["decision"] for model in (POOR, GOOD, GOOD)] == [
        *("promoted", "promoted", "champion already")
    ]
    assert "Evaluating" not in call.said
    assert call("promote", POOR, succeeds=False)["decision"] == "refused"
    assert (champion(store), "it fails eval/captions/cider_d" in call.said) == (3, True)
    for flags in (["--force"], ["--force", "--reason", " "], ["--reason", "why"]):
        call("promote", POOR, *flags, succeeds=False)
    assert call("promote", POOR, "--force", "--reason", "smaller")["decision"] == "forced"

    assert [call("rollback", "--reason", "oops")["model"] for _ in range(2)] == [GOOD, POOR]
    call("rollback", succeeds=False)
    assert champion(store) == 1
    assert [(entry["action"], entry.get("reason")) for entry in trail(store, 1)] == [
        *[("promoted", None), ("replaced", None), ("refused", None), ("forced", "smaller")],
        *[("rolled back", "oops"), ("restored", "oops")],
    ]


def test_both_models_are_scored_again_when_the_task_has_changed(call, store, workspace):
    call("promote", GOOD)
    # A recorded score that would shut every other model out, were it still believed.
    store.set_model_version_tag("capsight", 3, "eval/captions/cider_d", "9.9")
    edit_params(workspace, {"promotion.gates": {"eval/captions/cider_d": {"tolerance": 0.3}}})
    call("promote", "--dry-run", succeeds=False)
    edit_params(workspace, {"evaluate.captions.decoding.beam_size": 2})
    assert call("promote")["model"] == TWIN
    assert [f"Evaluating {model}" in call.said for model in (TWIN, GOOD)] == [True, True]


def test_a_floor_and_a_missing_or_nan_metric(call, store, workspace):
    edit_params(workspace, {"promotion.gates": {"eval/captions/loss": {"at_most": 4.5}}})
    call("promote", POOR, succeeds=False)
    call("promote", GOOD, "--dry-run")
    store.set_model_version_tag("capsight", 3, "eval/captions/loss", "nan")
    assert "it is nan" in str(call("promote", GOOD, succeeds=False))
    edit_params(workspace, {"promotion.gates": {"eval/captions/bleu": {"at_least": 0}}})
    assert "it is missing" in str(call("promote", TWIN, succeeds=False))
    edit_params(workspace, {"promotion.gates": {"eval/captoins/loss": {"at_least": 0}}})
    call("promote", TWIN, succeeds=False)
    assert (champion(store), "Did you mean captions?" in call.said) == (None, True)


def test_no_force_promotes_an_artifact_that_does_not_work(call, store):
    forced = ("promote", GOOD, "--force", "--reason", "now")
    others = store.get_model_version("capsight", 1).tags
    for tag, finding in (
        ("recorded_outputs", "not those that were recorded"),
        ("bundle_sha256", "does not load"),
    ):
        store.set_model_version_tag("capsight", 3, tag, others[tag])
        assert finding in str(call(*forced, succeeds=False))
    assert champion(store) is None


def test_a_checkpoint_is_a_version_that_is_scored_when_promoted(call, store):
    assert store.get_registered_model("capsight").aliases == {"candidate": 4}
    checkpoint, final = (store.get_model_version("capsight", number) for number in (2, 3))
    assert (checkpoint.run_id, checkpoint.tags["step"], final.tags["step"]) == (
        final.run_id,
        "20",
        "40",
    )
    assert ("Not evaluated" in checkpoint.description, "CIDEr-D" in final.description) == (
        True,
        True,
    )
    assert call("promote", CHECKPOINT)["decision"] == "promoted"
    assert f"Evaluating {CHECKPOINT}" in call.said


def test_compare(call, store, tmp_path):
    page = tmp_path / "report.html"
    found = call("compare", "--out", str(page))
    assert [run["name"] for run in found["runs"]] == ["v1 poor", f"v3 {MARKUP}", "v4 twin"]
    assert (found["parameters"]["train.steps"], found["warnings"]) == (["2", "40", "40"], [])
    assert set(found["parameters"]) == {
        "train.steps",
        "train.checkpoint_every",
        "optimizer.weight_decay",
    }
    html = page.read_text("utf-8")
    assert ("<script>" in html, html.count("<img"), html.count('src="data:')) == (False, 14, 14)

    run_id = store.get_model_version("capsight", 1).run_id
    before = store.get_run(run_id).data.tags["scored_on.captions"]
    store.set_tag(run_id, "scored_on.captions", "other")
    store.set_tag(run_id, "data.vocabulary.md5", "other")
    data, vocabulary = call("compare", run_id, TWIN, "--out", str(page))["warnings"]
    store.set_tag(run_id, "scored_on.captions", before)
    store.delete_tag(run_id, "data.vocabulary.md5")
    assert data == "captions was scored on different data or settings: v1 poor against v4 twin."
    assert "different vocabularies" in vocabulary
    for wrong in ("artifacts/absent", "models:/capsight/9", "0" * 32, "--sweep=absent"):
        call("compare", wrong, succeeds=False)


def test_compare_scores_a_model_from_elsewhere(call, tmp_path):
    found = call("compare", POOR, "artifacts/model", TWIN, "--out", str(tmp_path / "page.html"))
    _, imported, twin = found["runs"]
    assert (imported["name"], imported["run_id"], found["warnings"]) == (
        "artifacts/model",
        None,
        [],
    )
    assert imported["evaluate"]["captions"] == pytest.approx(twin["evaluate"]["captions"], rel=1e-4)
    assert found["parameters"] == {
        "optimizer.weight_decay": ["0.05", "", "0.0501"],
        "train.steps": ["2", "", "40"],
    }


def test_following_the_lineage_in_a_fresh_clone_gives_the_same_weights(call, tmp_path):
    facts = call("lineage", GOOD)
    assert (facts["uncommitted"], facts["parameters"]["train.steps"]) == (
        "notes.txt, params.yaml, unrelated.txt",
        "40",
    )
    assert {"torch", "dvc", "numpy"} < set(facts["packages"])
    sh("sh", "-ec", "\n".join(facts["commands"]), cwd=tmp_path, env={"OMP_NUM_THREADS": "2"})
    assert folder_digest(tmp_path / "rebuilt/artifacts/model") == facts["bundle_sha256"]
    assert (tmp_path / "rebuilt/notes.txt").read_text() == "as trained, with ***  \n\n"
    assert re.findall(r"(?m)^diff --git a/(\S+)", facts["patch"]) == ["notes.txt"]


def test_lineage_keeps_every_file_that_it_replaces(call, tmp_path):
    for text in ("mine", "mine too"):
        (tmp_path / "params.yaml").write_text(text)
        call("lineage", GOOD, "--out", str(tmp_path))
    kept = [(tmp_path / f"params.replaced{n}.yaml").read_text() for n in ("", ".2")]
    assert (kept, "params.replaced.2.yaml" in call.said) == (["mine", "mine too"], True)


def test_a_first_champion_must_beat_a_blind_guess_and_its_card_says_if_it_was_forced(call, store):
    edit_params(Path(), {"promotion.beat_baseline": True})
    gates = call("promote", POOR, succeeds=False)["gates"]
    assert [gate["gate"] for gate in gates if not gate["passed"]] == [
        "eval/captions/cider_d_baseline"
    ]
    assert champion(store) is None
    card = store.get_model_version("capsight", 1).description
    assert call("promote", POOR, "--force", "--reason", "a demo")["decision"] == "forced"
    noted = store.get_model_version("capsight", 1).description
    store.update_model_version("capsight", 1, card)
    assert re.search(r"Forced to be champion.*baseline.*a demo", noted)
    # Later models answer to the champion alone.
    assert not [g for g in call("promote", GOOD, "--dry-run")["gates"] if "baseline" in g["gate"]]


def test_each_logged_model_names_its_version_for_the_models_page(store):
    for version in store.search_model_versions():
        tags = store.get_logged_model(version.source.removeprefix("models:/")).tags
        listed = [{"name": "capsight", "version": int(version.version)}]
        assert json.loads(tags["mlflow.modelVersions"]) == listed


def test_a_run_that_kept_no_files_has_its_params_rebuilt(call, store, tmp_path):
    run = store.get_run(store.get_model_version("capsight", 1).run_id)
    call("lineage", POOR, "--out", str(tmp_path / "kept"))
    shutil.rmtree(local_file_uri_to_path(f"{run.info.artifact_uri}/lineage"))
    call("lineage", POOR, "--out", str(tmp_path / "rebuilt"))
    kept, rebuilt = (load_config(tmp_path / name / "params.yaml") for name in ("kept", "rebuilt"))
    assert os.listdir(tmp_path / "rebuilt") == ["params.yaml"]
    unrecorded = {"evaluate", "promotion", "registry"}
    assert rebuilt.model_dump(exclude=unrecorded) == kept.model_dump(exclude=unrecorded)


SERVE = """
import base64, json, sys, mlflow
from pathlib import Path
from mlflow.pyfunc.scoring_server import invocations

model, answers = mlflow.pyfunc.load_model(sys.argv[1]), []
for images, output in json.loads(sys.argv[2]):
    body = json.dumps({"inputs": {"image": images}, "params": {"output": output}})
    try:
        answer = invocations(body, "application/json", model, model.metadata.get_input_schema())
        answers.append(json.loads(answer.response)["predictions"])
    except mlflow.MlflowException as error:
        answers.append([error.get_http_status_code(), error.message])
print(json.dumps(answers))
"""


def test_the_served_model_answers_as_the_local_one_and_refuses_bad_images(
    store, workspace, tmp_path
):
    paths = sorted((workspace / "data/scenes/captioned/val").iterdir())[:2]
    good = [base64.b64encode(path.read_bytes()).decode() for path in paths]
    named = base64.b64encode(bytes(paths[0])).decode()
    requests = [(good, "caption"), (good, "embedding"), ([good[0], named], "all"), (good, "poem")]
    elsewhere = {"MLFLOW_TRACKING_URI": store.tracking_uri}
    done = sh(sys.executable, "-c", SERVE, GOOD, json.dumps(requests), cwd=tmp_path, env=elsewhere)
    captions, embeddings, bad_image, bad_output = json.loads(done.stdout)
    local = capsight.load(GOOD)
    assert captions == [
        {"caption": t, "log_prob": pytest.approx(p)} for t, p in local.caption_with_scores(paths)
    ]
    np.testing.assert_allclose(
        [row["embedding"] for row in embeddings], local.embed(paths), atol=1e-6
    )
    assert (bad_image[0], bad_output[0]) == (400, 400)
    assert "image 1: not an image in a known format" in bad_image[1]
