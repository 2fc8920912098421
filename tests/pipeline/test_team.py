"""From a sweep to a served champion, on a team's real servers. The tests go on from one another.

With CAPSIGHT_SCREENSHOTS set to a folder, the pages that Chromium opened are saved there.
"""

import base64
import contextlib
import json
import os
import urllib.error
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from dvc.repo import Repo
from mlflow import MlflowClient

import capsight
import team_servers
from capsight.inference.bundle import Bundle
from running import are_gone
from support import TINY, set_flags, sh
from team_servers import SECRETS, call, free_ports, program, running, until

pytestmark = [pytest.mark.slow, pytest.mark.pipeline, pytest.mark.xdist_group("team")]
SETTINGS = TINY | {
    "generate.scenes": {"train_images": 1000, "val_images": 40},
    "train": {"steps": 150, "batch_size": 16},
    "runtime": {"log_every": 10, "validate_every": 30},
    "evaluate.shapes": None,
}
SWEEP = "metric: eval/captions/cider_d\ngrid:\n  optimizer.lr: [0.008, 1e30, 0.0002]\n"
GOOD, WORSE = "models:/capsight/1", "models:/capsight/2"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    logs, root = tmp_path_factory.mktemp("servers"), tmp_path_factory.mktemp("workspace")
    sh("capsight", "init", *set_flags(SETTINGS), cwd=root)
    pipeline = (root / "prefect.yaml").read_text()
    nightly = 'schedules: [{cron: "0 2 * * *", timezone: UTC, active: false}]'
    (root / "prefect.yaml").write_text(pipeline.replace("schedules: []", nightly, 1))
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(team_servers.postgresql(logs))
        s3, storage = stack.enter_context(team_servers.s3_store(logs))
        mlflow, prefect = stack.enter_context(
            team_servers.mlflow_and_prefect(logs, database, storage)
        )
        # As behind a proxy that asks for a password.
        uri = mlflow.replace("//", f"//team:{team_servers.WEB_PASSWORD}@")
        env = storage | {"MLFLOW_TRACKING_URI": uri, "PREFECT_API_URL": f"{prefect}/api"}
        up = stack.enter_context(running("capsight", "up", log=root / "up.log", env=env, cwd=root))
        until(lambda: "Ctrl-C" in (root / "up.log").read_text() or up.poll())
        assert up.poll() is None, (root / "up.log").read_text()

        def command(*arguments, succeeds=True):
            done = sh(*arguments, cwd=root, env=env, succeeds=succeeds)
            assert not any(secret in done.output for secret in SECRETS)
            return done

        yield SimpleNamespace(
            root=root,
            env=env,
            s3=s3,
            up=up,
            command=command,
            mlflow=mlflow,
            prefect=prefect,
            api=f"{prefect}/api",
            client=MlflowClient(mlflow),
        )


def start(team, flow, **parameters):
    deployment = call(f"{team.api}/deployments/name/{flow}-flow/local")["id"]
    return call(f"{team.api}/deployments/{deployment}/create_flow_run", {"parameters": parameters})[
        "id"
    ]


def ended(team, run):
    def state():
        found = call(f"{team.api}/flow_runs/{run}")["state"]
        return found["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and found

    found = until(state, 900)
    return found["type"], found["message"]


def of_run(team, run, things):
    return call(f"{team.api}/{things}/filter", {things: {"flow_run_id": {"any_": [run]}}})


def log_of(team, run):
    return "\n".join(entry["message"] for entry in of_run(team, run, "logs"))


def aliases(team):
    return team.client.get_registered_model("capsight").aliases


def test_a_sweep_outlives_a_failed_trial_and_skips_what_is_finished(team):
    assert call(f"{team.api}/deployments/name/pretrain-flow/local")["schedules"][0]["schedule"][
        "cron"
    ]
    (team.root / "rates.yaml").write_text(SWEEP)
    team.sweep = start(team, "sweep", file="rates.yaml")
    state, message = ended(team, team.sweep)
    assert (state, "1 of the trials failed" in message, "diverged" in message) == (
        "FAILED",
        True,
        True,
    ), message
    parent, *trials = team.client.search_runs(["1"], order_by=["start_time"])
    assert {trial.data.tags["mlflow.parentRunId"] for trial in trials} == {parent.info.run_id}
    assert [trial.info.status for trial in trials] == ["FINISHED", "FAILED", "FINISHED"]
    assert len({trial.data.tags["data.prepared.md5"] for trial in trials}) == 1
    assert aliases(team) == {"candidate": "1"}
    (summary,) = of_run(team, team.sweep, "artifacts")
    assert f"{team.mlflow}/#/experiments/1/runs/{parent.info.run_id}" in summary["data"]

    (team.root / "rates.yaml").write_text(SWEEP.replace("1e30, ", ""))
    again = json.loads(team.command("capsight", "sweep", "rates.yaml", "--json").stdout)
    assert ([trial["skipped"] for trial in again["trials"]], again["best"]) == ([True, True], GOOD)
    assert len(team.client.search_runs(["1"])) == 4
    (team.root / "failing.yaml").write_text("grid: {data.path: [absent]}")
    failed = team.command("capsight", "sweep", "failing.yaml", "--json", succeeds=False)
    assert "does not exist" in json.loads(failed.stdout)["trials"][0]["error"]


def test_compare_promote_refuse_and_roll_back(team):
    found = json.loads(team.command("capsight", "compare", "--sweep", "rates", "--json").stdout)
    assert (found["parameters"], found["warnings"]) == ({"optimizer.lr": ["0.008", "0.0002"]}, [])
    assert ended(team, start(team, "promote"))[0] == "COMPLETED"
    state, message = ended(team, start(team, "promote", model=WORSE))
    assert (state, "eval/captions/cider_d" in message, aliases(team)["champion"]) == (
        "FAILED",
        True,
        "1",
    )
    team.command("capsight", "promote", WORSE, "--force", "--reason", "to try a rollback")
    assert aliases(team)["champion"] == "2"
    team.command("capsight", "rollback")
    assert aliases(team)["champion"] == "1"


def test_the_champion_is_served(team, tmp_path, monkeypatch):
    (port,), model = free_ports(1), "models:/capsight@champion"
    paths = sorted((team.root / "data/scenes/captioned/val").iterdir())[:3]
    records = [{"image": base64.b64encode(path.read_bytes()).decode()} for path in paths]
    serve = ("mlflow", "models", "serve", "-m", model, "--env-manager", "local", "--port", port)
    with running(*serve, log=tmp_path / "serve.log", env=team.env, cwd=tmp_path):
        until(lambda: call(f"http://127.0.0.1:{port}/ping"))
        url = f"http://127.0.0.1:{port}/invocations"
        answers = call(url, {"dataframe_records": records})["predictions"]
        with pytest.raises(urllib.error.HTTPError) as refusal:
            call(url, {"dataframe_records": [{"image": records[0]["image"][:200]}]})
        assert (refusal.value.code, b"image 0: damaged image" in refusal.value.read()) == (
            400,
            True,
        )
    monkeypatch.setenv("MLFLOW_TRACKING_URI", team.mlflow)
    local = capsight.load(model)
    assert [answer["caption"] for answer in answers] == local.caption(paths)
    np.testing.assert_allclose(
        [answer["embedding"] for answer in answers], local.embed(paths), atol=1e-5
    )


def test_chromium_shows_the_pages(team, tmp_path):
    from playwright.sync_api import sync_playwright

    runs = [team.client.get_model_version("capsight", number).run_id for number in "12"]
    compare = f"/compare-runs?runs={json.dumps(runs)}&experiments={json.dumps(['1'])}"
    pages = {
        "mlflow_compare": (
            f"{team.mlflow}/#{compare}&workflowType=machine_learning",
            "optimizer.lr=0.0002",
        ),
        "mlflow_model": (
            f"{team.mlflow}/#/models/capsight/versions/1?workflowType=machine_learning",
            "champion",
        ),
        "prefect_run": (f"{team.prefect}/runs/flow-run/{team.sweep}", "1 of the trials failed"),
        "mlflow_models": (
            f"{team.mlflow}/#/experiments/1/models?workflowType=machine_learning",
            "data/scenes/captioned (val)",
        ),
        "comparison": ((team.root / "comparison.html").as_uri(), "Parameters that differ"),
    }
    folder = Path(os.environ.get("CAPSIGHT_SCREENSHOTS", tmp_path))
    with sync_playwright() as playwright:
        offline = ["--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=offline)
        for name, (url, text) in pages.items():
            page = browser.new_page(
                viewport={
                    "width": {"mlflow_models": 2700}.get(name, 1700 if "mlflow" in name else 1280),
                    "height": 1400 if "compar" in name else 900,
                }
            )
            page.goto(url)
            try:
                page.get_by_text(text).first.wait_for(timeout=90_000)
                if name == "mlflow_compare":
                    page.get_by_text("Show diff only").first.click()
                    page.get_by_role("combobox").nth(1).click()
                    page.keyboard.press("Backspace")
                    page.keyboard.type("eval/captions/cider_d")
                    page.keyboard.press("Enter")
                    page.get_by_text("Comparing 2 Runs").click()
                page.wait_for_timeout(3000)  # For the plots.
            finally:
                page.screenshot(
                    path=folder / f"{name}.png",
                    clip={
                        "x": 0,
                        "y": 0,
                        "width": 1990 if name == "mlflow_models" else 1266,
                        "height": 1400,
                    },
                )
            assert not any(secret in page.content() for secret in SECRETS)
            page.close()


def test_runs_started_together_keep_their_overrides_and_wait_out_a_busy_dvc(team):
    params = (team.root / "params.yaml").read_bytes()
    with Repo(str(team.root)) as repo, repo.lock:
        changes = ({"train.steps": 3}, {"train.steps": 4, "train.seed": 7})
        runs = [start(team, "pretrain", overrides=change) for change in changes]
        until(lambda: any("Retry 1/" in log_of(team, run) for run in runs))
    runs.append(start(team, "evaluate", models=[GOOD, WORSE]))
    assert [ended(team, run)[0] for run in runs] == ["COMPLETED"] * 3
    trained = [
        team.client.get_run(team.client.get_model_version("capsight", n).run_id) for n in "34"
    ]
    found = {(run.data.params["train.steps"], run.data.params["train.seed"]) for run in trained}
    assert (found, (team.root / "params.yaml").read_bytes()) == ({("3", "0"), ("4", "7")}, params)
    assert all("in MLflow](" in of_run(team, run, "artifacts")[0]["data"] for run in runs)
    with pytest.raises(urllib.error.HTTPError, match="409"):
        start(team, "promote", dry_run="perhaps")


def test_cancelling_stops_the_training_and_leaves_a_checkpoint(team):
    params, before = (
        (team.root / "params.yaml").read_bytes(),
        psutil.Process(team.up.pid).children(True),
    )
    run = start(team, "pretrain", overrides={"train.steps": 10**6, "runtime.workers": 1})
    until(lambda: "step 10/" in log_of(team, run))
    family = set(psutil.Process(team.up.pid).children(recursive=True)) - set(before)
    team.command("prefect", "flow-run", "cancel", run)
    assert ended(team, run)[0] == "CANCELLED"
    until(lambda: are_gone(family), 60)
    (checkpoint,) = (team.root / ".capsight/interrupted").iterdir()
    assert Bundle.load(checkpoint).optimizer_state["updates_done"] >= 10
    assert (team.root / "params.yaml").read_bytes() == params


def test_a_search_stays_in_its_range(team):
    search = "metric: val/loss\nset: {train.steps: 3}\nsearch:\n  trials: 1\n  space:\n"
    search += "    optimizer.lr: {low: 1e-4, high: 1e-3, log: true}\n    train.batch_size: [4, 6]\n"
    (team.root / "search.yaml").write_text(search)
    (trial,) = json.loads(team.command("capsight", "sweep", "search.yaml", "--json").stdout)[
        "trials"
    ]
    chosen = team.client.get_run(trial["run_id"]).data.params
    assert (1e-4 <= float(chosen["optimizer.lr"]) <= 1e-3, chosen["train.batch_size"] in "46") == (
        True,
        True,
    )


def test_s3_holds_artifacts_data_and_a_source_and_no_credential_is_anywhere(team):
    team.command("dvc", "remote", "add", "--default", "team", "s3://team/dvc")
    team.command("dvc", "push")
    assert "in sync" in team.command("dvc", "status", "--cloud").output
    for path in (team.root / "data/scenes/labelled/test").glob("*/*"):
        team.s3.put_object(
            Bucket="team", Key=f"shapes/{path.parent.name}/{path.name}", Body=path.read_bytes()
        )
    found = json.loads(team.command("capsight", "inspect", "s3://team/shapes", "--json").stdout)
    assert (found["images"], found["classes"]) == (30, 5)

    pages = team.s3.get_paginator("list_objects_v2").paginate(Bucket="team")
    keys = [entry["Key"] for page in pages for entry in page["Contents"]]
    assert any(key.startswith("mlflow/") and key.endswith("weights.safetensors") for key in keys)
    small = [key for key in keys if not key.endswith((".py", ".png"))]
    texts = [team.s3.get_object(Bucket="team", Key=key)["Body"].read() for key in small]
    texts += [
        path.read_bytes()
        for path in (*team.root.glob("*.*"), *team.root.glob(".capsight/*.*"))
        if path.is_file()
    ]
    flow_runs = call(f"{team.api}/flow_runs/filter", {})
    records = [team.client.search_runs(["1"]), team.client.search_model_versions(), flow_runs]
    records += [
        of_run(team, run["id"], things) for run in flow_runs for things in ("logs", "artifacts")
    ]
    records.append(team.command("capsight", "lineage", GOOD).output)
    everything = b"".join(texts) + str(records).encode()
    assert [secret for secret in SECRETS if secret.encode() in everything] == []
