"""`capsight up`, used from a second terminal that has only what it printed."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import psutil
import pyarrow.parquet as pq
import pytest

import capsight
from capsight.api.retraining import has_new_files
from capsight.config.loading import load_config
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import folder_digest
from capsight.utils.subprocesses import stop_with_descendants, tool_environment
from running import are_gone, listeners, running, until
from support import CHECKOUT, ODD_NAME, TINY, commit_all, set_flags, sh
from team_servers import call

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("up")]
STAGES = [
    *("code", "generate@scenes", "prepare", "vocabulary", "tokenize", "pretrain"),
    *("evaluate@captions", "evaluate@shapes", "register"),
]


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    root = tmp_path_factory.mktemp("up") / ODD_NAME
    root.mkdir()
    (root / "models.py").write_text("raise SystemExit('the wrong models was imported')\n")
    sh("capsight", "init", *set_flags(TINY), cwd=root)
    command = ["capsight", "up", "--prefect-port", "0", "--mlflow-port", "0"]
    with subprocess.Popen(
        command, cwd=root, env=tool_environment(), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            printed = ""
            while "Ctrl-C" not in printed:
                line = process.stdout.readline()
                assert line, printed
                printed += line
            prefect, mlflow = re.findall(r"^\w+ +(http://[\d.:]+)", printed, re.MULTILINE)
            yield SimpleNamespace(
                root=root,
                process=process,
                api=f"{prefect}/api",
                mlflow=f"{mlflow}/api/2.0/mlflow",
                commands="\n".join(re.findall(r"^  (.+)$", printed, re.MULTILINE)),
            )
            family = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGINT)
            assert (process.wait(120), are_gone(family)) == (0, True), "Ctrl-C must stop them all"
        finally:
            stop_with_descendants(process)


def run_deployment(up, home, overrides=None, flow="pretrain"):
    """The exit status, the flow run and its tasks."""
    script = up.commands.replace("pretrain-flow", f"{flow}-flow")
    script += f" -p 'overrides={json.dumps(overrides)}'" if overrides else ""
    bare = {"PATH": os.defpath, "HOME": str(home)}
    done = subprocess.run(
        ["sh", "-c", script], cwd=home, env=bare, timeout=400, stdout=subprocess.PIPE, text=True
    )
    up.watched = " ".join(done.stdout.split())
    run = call(f"{up.api}/flow_runs/filter", {"sort": "START_TIME_DESC"})[0]
    query = {"flow_runs": {"id": {"any_": [run["id"]]}}, "sort": "EXPECTED_START_TIME_ASC"}
    return done.returncode, run, call(f"{up.api}/task_runs/filter", query)


def run_flow(up, flow, **parameters):
    """The state in which it ended."""
    deployment = call(f"{up.api}/deployments/name/{flow}-flow/local")["id"]
    run = call(f"{up.api}/deployments/{deployment}/create_flow_run", {"parameters": parameters})

    def has_ended():
        time.sleep(0.3)
        state = call(f"{up.api}/flow_runs/{run['id']}")["state"]
        return state["type"] not in ("SCHEDULED", "PENDING", "RUNNING") and state

    return until(has_ended, 300)


@pytest.fixture(scope="module")
def first_run(up, tmp_path_factory):
    """Version 1. Every test that trains asks for this first."""
    params = (up.root / "params.yaml").read_bytes()
    status, run, tasks = run_deployment(up, tmp_path_factory.mktemp("home"), {"train.steps": 4})
    assert (up.root / "params.yaml").read_bytes() == params
    return status, run, tasks, up.watched


@pytest.fixture(scope="module")
def champion(up, first_run):
    assert run_flow(up, "promote", model="models:/capsight/1")["type"] == "COMPLETED"


def test_the_deployment_runs_each_stage_as_a_task(up, first_run):
    status, run, tasks, watched = first_run
    assert (status, run["state_type"]) == (0, "COMPLETED"), run["state"]["message"]
    assert [task["name"] for task in tasks] == STAGES
    assert re.search(r"models:/capsight/1 is the candidate.*CIDEr-D: \d.*top-1: \d", watched)
    query = {"logs": {"task_run_id": {"any_": [tasks[STAGES.index("pretrain")]["id"]]}}}
    assert any("step 4/4  loss" in log["message"] for log in call(f"{up.api}/logs/filter", query))

    version = call(f"{up.mlflow}/model-versions/get?name=capsight&version=1")
    record = call(f"{up.mlflow}/runs/get?run_id={version['model_version']['run_id']}")["run"]
    assert {"key": "train.steps", "value": "4"} in record["data"]["params"]
    assert list(up.root.parent.iterdir()) == [up.root]


def test_the_evaluate_and_promote_deployments(up, champion):
    options = {"models": ["models:/capsight/1"], "overrides": {"evaluate.shapes": None}}
    assert run_flow(up, "evaluate", **options)["type"] == "COMPLETED"
    for flow in ("evaluate", "promote"):
        (run,) = call(f"{up.api}/flow_runs/filter", {"flows": {"name": {"any_": [f"{flow}-flow"]}}})
        tasks = call(f"{up.api}/task_runs/filter", {"flow_runs": {"id": {"any_": [run["id"]]}}})
        assert [task["name"] for task in tasks] == [flow]
        query = {"artifacts": {"flow_run_id": {"any_": [run["id"]]}}}
        (summary,) = call(f"{up.api}/artifacts/filter", query)
        assert "in MLflow](" in summary["data"]
        assert "cider" in summary["data"].lower()
    aliased = call(f"{up.mlflow}/registered-models/alias?name=capsight&alias=champion")
    assert aliased["model_version"]["version"] == "1"


def events_of(up, name):
    return call(f"{up.api}/events/filter", {"filter": {"event": {"name": [name]}}})["events"]


def test_the_index_and_monitor_deployments(up, champion, shared_data):
    images = up.root / "data/scenes/captioned/val"
    assert run_flow(up, "index", source=str(images), out="index")["type"] == "COMPLETED"
    query = images / "000003.png"
    found = capsight.Workspace(up.root).search("models:/capsight/1", up.root / "index", image=query)
    assert (found[0].image, found[0].score) == (str(query), pytest.approx(1, abs=1e-3))

    photographs = up.root / "data/incoming"
    photographs.mkdir()
    for path in sorted((shared_data / "flickr8k/images").iterdir())[:30]:
        shutil.copy(path, photographs)
    assert run_flow(up, "monitor")["type"] == "COMPLETED"
    (event,) = until(lambda: events_of(up, "capsight.drift.detected"))
    assert "drifted from the data of models:/capsight/1" in event["payload"]["message"]
    assert "have drifted" in (up.root / "drift.html").read_text()


def test_the_predict_deployment_and_no_automation_until_it_is_turned_on(up, champion):
    options = {"source": "data/scenes/captioned/val", "out": "predictions", "caption": True}
    assert run_flow(up, "predict", **options)["type"] == "COMPLETED"
    rows = pq.read_table(up.root / "predictions").to_pylist()
    assert [(row["model"], row["model_version"], "caption" in row) for row in rows] == [
        ("models:/capsight/1", 1, True)
    ] * 10
    # Another test gives a second workspace its deployments on this server.
    of_our_pool = {"work_pools": {"name": {"any_": ["capsight"]}}}
    deployments = {each["id"]: each for each in call(f"{up.api}/deployments/filter", of_our_pool)}
    automations = call(f"{up.api}/automations/filter", {})
    ours = [each for each in automations if each["actions"][0]["deployment_id"] in deployments]
    assert [automation["enabled"] for automation in ours] == [False] * 5
    schedules = [schedule for each in deployments.values() for schedule in each["schedules"]]
    assert [schedule["active"] for schedule in schedules] == [False] * 2


def test_a_retraining_that_failed_is_asked_for_again(up, champion):
    assert run_flow(up, "retrain", overrides={"train.stepz": 1})["name"] == "Failed"
    assert run_flow(up, "watch")["type"] == "COMPLETED"
    assert len(until(lambda: events_of(up, "capsight.data.changed"))) == 1
    # The champion was trained on this data.
    assert run_flow(up, "retrain")["name"] == "Skipped"
    paths = WorkspacePaths(up.root)
    assert not has_new_files(paths, load_config(paths.params))


def test_the_environment_points_a_run_at_other_servers(up, first_run, monkeypatch, tmp_path):
    store = up.mlflow.removesuffix("/api/2.0/mlflow")
    servers = {"MLFLOW_TRACKING_URI": store, "PREFECT_API_URL": up.api}
    done = sh("capsight", "run", "--json", "--set", "train.steps=3", cwd=up.root, env=servers)
    results = json.loads(done.stdout)
    assert (results["store"], results["version"] > 1) == (store, True)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    image = up.root / "data/scenes/captioned/val/000000.png"
    local = capsight.load(up.root / "artifacts/model")
    assert capsight.load(results["model"]).caption_with_scores(image) == local.caption_with_scores(
        image
    )


def test_a_mistyped_override_is_refused_in_the_terminal(up, tmp_path):
    status, _, tasks = run_deployment(up, tmp_path, {"train.stpes": 5})
    assert (status, tasks) == (1, [])
    assert "unknown parameter train.stpes. Did you mean steps?" in up.watched


def test_two_deployment_runs_survive_an_edit_of_params_and_a_kill(up, first_run, request):
    ws, params = capsight.Workspace(up.root), up.root / "params.yaml"
    deployment = call(f"{up.api}/deployments/name/pretrain-flow/local")["id"]
    known, runs = {run.name for run in ws.runs()}, {}
    for seed in (1, 2):
        overrides = {"train": {"seed": seed, "steps": 200}, "runtime.resume.every_steps": 20}
        body = {
            "parameters": {
                "overrides": overrides | {"evaluate.shapes": None, "runtime.validate_every": 100}
            }
        }
        runs[seed] = call(f"{up.api}/deployments/{deployment}/create_flow_run", body)["id"]
    until(lambda: [run.status for run in ws.runs() if run.name not in known] == ["running"] * 2)
    request.addfinalizer(partial(params.write_text, params.read_text()))
    edited = params.read_text().replace("  lr: 0.008", "  lr: 0.003") + "# my note\n"
    assert "  lr: 0.003" in edited
    params.write_text(edited)

    def training():
        family = psutil.Process(up.process.pid).children(recursive=True)
        with suppress(psutil.Error):
            return [
                item
                for item in family
                if " ".join(item.cmdline()).startswith("capsight stage pretrain")
            ]

    until(lambda: any(up.root.glob(".capsight/runs/*/checkpoints/step-*")))
    until(training)[0].kill()

    def states():
        time.sleep(0.5)
        return {call(f"{up.api}/flow_runs/{item}")["state_type"] for item in runs.values()}

    until(lambda: not states() & {"SCHEDULED", "PENDING", "RUNNING"}, 300)
    assert (states(), params.read_text()) == ({"COMPLETED"}, edited)
    query = {"flow_runs": {"id": {"any_": list(runs.values())}}}
    assert max(item["run_count"] for item in call(f"{up.api}/task_runs/filter", query)) == 2
    models = [ws.lineage(run.model) for run in ws.runs() if run.name not in known]
    assert {
        (model.parameters["train.seed"], model.parameters["optimizer.lr"], model.step)
        for model in models
    } == {("1", "0.008", 200), ("2", "0.008", 200)}
    assert len({model.bundle_sha256 for model in models}) == 2
    assert (
        folder_digest(up.root / "artifacts/model")
        == ws.lineage("models:/capsight@candidate").bundle_sha256
    )


def test_a_second_workspace_gets_separate_deployments_and_dies_whole(up, tmp_path):
    sh("capsight", "init", "birds", *set_flags(TINY), cwd=tmp_path)
    servers = {
        "PREFECT_API_URL": up.api,
        "MLFLOW_TRACKING_URI": up.mlflow.removesuffix("/api/2.0/mlflow"),
    }
    for root in (tmp_path / "birds", tmp_path / "moved"):
        (tmp_path / "birds").rename(root)
        with running("capsight", "up", cwd=root, env=servers) as second:
            second.awaits("pretrain-flow/local-birds --watch")
            family = second.family()
            second.process.kill()
        until(partial(are_gone, family), 60)
    pools = {
        item["name"]: item["work_pool_name"] for item in call(f"{up.api}/deployments/filter", {})
    }
    assert (pools["local"], pools["local-birds"]) == ("capsight", "capsight-birds")


def test_a_deployment_takes_its_workspace_from_git_and_its_data_from_the_remote(
    up, tmp_path, corpus
):
    shutil.copytree(corpus.folder / "captioned", (root := tmp_path / "theirs") / "photos")
    settings = {key: value for key, value in TINY.items() if not key.startswith("generate")}
    settings |= {
        "generate": {},
        "data.path": "photos",
        "evaluate.shapes": None,
        "registry.name": "theirs",
    }
    capsight.Workspace.create(root, overrides=settings)
    for command in (
        ("add", "photos"),
        ("remote", "add", "-d", "team", tmp_path / "remote"),
        ("push", "photos"),
    ):
        sh("dvc", *command, cwd=root)
    commit_all(root)
    sh("git", "clone", "-q", "--bare", root, "server.git", cwd=tmp_path)
    manual = (CHECKOUT / "docs/reference/team.md").read_text()
    entry = re.search(r"```yaml\n(  - name: from-git.*?)```", manual, re.DOTALL)[1]
    entry = re.sub(r"https://\S+", (tmp_path / "server.git").as_uri(), entry)
    (root / "prefect.yaml").write_text(f"deployments:\n{entry}")
    servers = {
        "PREFECT_API_URL": up.api,
        "MLFLOW_TRACKING_URI": up.mlflow.removesuffix("/api/2.0/mlflow"),
    }
    sh("prefect", "work-pool", "create", "cluster", "--type", "process", cwd=root, env=servers)
    sh("prefect", "--no-prompt", "deploy", "--name", "from-git", cwd=root, env=servers)
    shutil.rmtree(root)
    deployment = call(f"{up.api}/deployments/name/pretrain-flow/from-git")["id"]
    run = call(f"{up.api}/deployments/{deployment}/create_flow_run", {})["id"]
    worker = ("prefect", "worker", "start", "--pool", "cluster", "--run-once")
    said = sh(
        *worker, cwd=tmp_path, env=servers | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    ).output
    assert call(f"{up.api}/flow_runs/{run}")["state_type"] == "COMPLETED", said
    version = call(f"{up.mlflow}/registered-models/alias?name=theirs&alias=candidate")[
        "model_version"
    ]
    md5 = next(tag["value"] for tag in version["tags"] if tag["key"] == "data.prepared.md5")
    assert (tmp_path / "remote/files/md5" / md5[:2] / md5[2:]).is_file()


def test_a_failed_stage_fails_the_flow_with_its_cause(up, tmp_path):
    status, run, tasks = run_deployment(up, tmp_path, {"vocabulary.pieces": 9999})
    assert (status, run["state_type"]) == (1, "FAILED")
    assert re.match(r"Stage \w+ failed: vocabulary\.pieces is 9999", run["state"]["message"])
    assert "pretrain" not in [task["name"] for task in tasks]


def test_capsight_run_uses_these_servers_and_fails_without_a_traceback(up):
    before = int(call(f"{up.api}/flow_runs/count", {}))
    done = sh("capsight", "run", "--set", "vocabulary.pieces=9999", cwd=up.root, succeeds=False)
    assert re.match(r"error: Stage \w+ failed: vocabulary\.pieces", done.stderr.splitlines()[-1])
    assert int(call(f"{up.api}/flow_runs/count", {})) == before + 1
    assert "already" in sh("capsight", "up", cwd=up.root, succeeds=False).stderr


def test_servers_listen_on_loopback(up):
    family = psutil.Process(up.process.pid).children(recursive=True)
    assert {ip for _, ip in listeners(family)} == {"127.0.0.1"}
