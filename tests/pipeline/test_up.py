"""`capsight up`, used from a second terminal that has only what it printed."""

import json
import os
import re
import signal
import subprocess
import urllib.request
from types import SimpleNamespace

import psutil
import pytest

import capsight
from capsight.workspace.processes import stop_with_descendants, tool_environment
from running import are_gone, listeners
from support import ODD_NAME, TINY, set_flags, sh

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("up")]
STAGES = [
    *("generate@scenes", "prepare", "vocabulary", "tokenize", "pretrain"),
    *("evaluate@captions", "evaluate@shapes", "register"),
]


def call(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.load(response)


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
        finally:
            stop_with_descendants(process)


def run_deployment(up, home, overrides=None, flow="pretrain"):
    """The exit status, the flow run and its tasks."""
    script = f"{up.commands.replace('pretrain-flow', f'{flow}-flow')} --watch-interval 2"
    script += f" -p 'overrides={json.dumps(overrides)}'" if overrides else ""
    bare = {"PATH": os.defpath, "HOME": str(home)}
    done = subprocess.run(["sh", "-c", script], cwd=home, env=bare, timeout=400)
    run = call(f"{up.api}/flow_runs/filter", {"sort": "START_TIME_DESC"})[0]
    query = {"flow_runs": {"id": {"any_": [run["id"]]}}, "sort": "EXPECTED_START_TIME_ASC"}
    return done.returncode, run, call(f"{up.api}/task_runs/filter", query)


def test_the_deployment_runs_each_stage_as_a_task(up, tmp_path):
    params = (up.root / "params.yaml").read_bytes()
    status, run, tasks = run_deployment(up, tmp_path, {"train.steps": 4})
    assert (status, run["state_type"]) == (0, "COMPLETED"), run["state"]["message"]
    assert [task["name"] for task in tasks] == STAGES
    query = {"logs": {"task_run_id": {"any_": [tasks[STAGES.index("pretrain")]["id"]]}}}
    assert any("step 4/4  loss" in log["message"] for log in call(f"{up.api}/logs/filter", query))
    assert (up.root / "params.yaml").read_bytes() == params

    version = call(f"{up.mlflow}/registered-models/alias?name=capsight&alias=candidate")
    record = call(f"{up.mlflow}/runs/get?run_id={version['model_version']['run_id']}")["run"]
    assert {"key": "train.steps", "value": "4"} in record["data"]["params"]
    assert list(up.root.parent.iterdir()) == [up.root]


def test_the_evaluate_and_promote_deployments(up, tmp_path):
    for flow, overrides in (("evaluate", {"evaluate.shapes": None}), ("promote", None)):
        status, run, tasks = run_deployment(up, tmp_path, overrides, flow)
        assert (status, [task["name"] for task in tasks]) == (0, [flow]), run["state"]["message"]
        query = {"artifacts": {"flow_run_id": {"any_": [run["id"]]}}}
        (summary,) = call(f"{up.api}/artifacts/filter", query)
        assert ("in MLflow](" in summary["data"], "cider" in summary["data"].lower()) == (
            True,
            True,
        )
    champion = call(f"{up.mlflow}/registered-models/alias?name=capsight&alias=champion")
    assert champion["model_version"]["version"] == "1"


def test_the_environment_points_a_run_at_other_servers(up, monkeypatch, tmp_path):
    store = up.mlflow.removesuffix("/api/2.0/mlflow")
    servers = {"MLFLOW_TRACKING_URI": store, "PREFECT_API_URL": up.api}
    done = sh("capsight", "run", "--json", "--set", "train.steps=3", cwd=up.root, env=servers)
    results = json.loads(done.stdout)
    assert (results["store"], results["version"]) == (store, 2)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    image = up.root / "data/scenes/captioned/val/000000.png"
    local = capsight.load(up.root / "artifacts/model")
    assert capsight.load(results["model"]).caption_with_scores(image) == local.caption_with_scores(
        image
    )


def test_a_failed_stage_fails_the_flow_with_its_cause(up, tmp_path):
    status, run, tasks = run_deployment(up, tmp_path, {"vocabulary.pieces": 9999})
    assert (status, run["state_type"]) == (1, "FAILED")
    assert re.match(r"Stage \w+ failed: vocabulary\.pieces is 9999", run["state"]["message"])
    assert "pretrain" not in [task["name"] for task in tasks]


def test_capsight_run_uses_these_servers_and_fails_without_a_traceback(up):
    before = call(f"{up.api}/flow_runs/count", {})
    done = sh("capsight", "run", "--set", "vocabulary.pieces=9999", cwd=up.root, succeeds=False)
    assert re.match(r"error: Stage \w+ failed: vocabulary\.pieces", done.stderr.splitlines()[-1])
    assert call(f"{up.api}/flow_runs/count", {}) == before + 1
    assert "already" in sh("capsight", "up", cwd=up.root, succeeds=False).stderr


def test_servers_listen_on_loopback_and_ctrl_c_stops_them_all(up):
    family = psutil.Process(up.process.pid).children(recursive=True)
    assert {ip for _, ip in listeners(family)} == {"127.0.0.1"}
    up.process.send_signal(signal.SIGINT)
    assert up.process.wait(120) == 0
    assert are_gone(family), family
