"""A real MLflow server that others use too, behind a proxy that can refuse."""

import re
import shutil
import sqlite3
from contextlib import chdir, closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient

import capsight
from capsight.cli.main import main
from capsight.config.loading import load_config
from capsight.errors import CapsightError, TransientError
from capsight.steps import run_stage
from capsight.tracking.ownership import Project
from capsight.tracking.sweeps import SweepRun, trial_runs
from capsight.workspace.servers.local import is_listening
from registries import trained
from running import running, until
from support import TINY, edit_params, run_stages, serving
from team_servers import free_ports

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("team server")]


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as theirs, closing(sqlite3.connect(target)) as copy:
        theirs.backup(copy)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("team"), free_ports(1)
    team = SimpleNamespace(refuses=None, database=folder / "team.db")
    team.first_state = folder / "first_state.db"

    class Proxy(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request, status = team.refuses or ("never", 0)
            content, kind = b"<html>No.</html>", "text/html"
            if not re.search(request, f"{self.command} {self.path}"):
                with closing(HTTPConnection("127.0.0.1", port)) as inner:
                    inner.request(
                        self.command,
                        self.path,
                        body,
                        {"Content-Type": self.headers["Content-Type"] or ""},
                    )
                    reply = inner.getresponse()
                    status, content, kind = (
                        reply.status,
                        reply.read(),
                        reply.headers["Content-Type"],
                    )
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

        def log_message(self, *_):
            pass

    command = ("mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1")
    options = ("--backend-store-uri", f"sqlite:///{team.database}")
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with running(*command, *options, cwd=folder, env=quiet), serving(Proxy) as team.url:
        team.template = trained(folder / "workspace")
        until(lambda: is_listening(f"http://127.0.0.1:{port}"))
        MlflowClient(team.url).create_experiment("capsight")
        copy_database(team.database, team.first_state)
        yield team


@pytest.fixture
def team(server, monkeypatch, tmp_path):
    """The server with one empty experiment, and a trained workspace that it has not heard of."""
    copy_database(server.first_state, server.database)
    server.root = shutil.copytree(server.template, tmp_path / "workspace")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.chdir(server.root)
    server.refuses, server.client = None, MlflowClient(server.url)
    return server


@pytest.mark.parametrize(
    ("status", "remedy"), [(403, "Check your credentials"), (413, "limits a request's size")]
)
@pytest.mark.parametrize("upload", ["PUT .*/eval/", "PUT .*safetensors"])
def test_a_refused_upload_is_explained_and_registers_nothing(team, upload, status, remedy):
    team.refuses = (upload, status)
    with pytest.raises(CapsightError, match=f"(?s)could not be uploaded.*{remedy}") as caught:
        run_stage("register")
    assert (type(caught.value), team.client.search_model_versions()) == (CapsightError, [])


@pytest.mark.parametrize("status", [429, 502, 503, 504])
@pytest.mark.parametrize(
    "request_", ["experiments/get-by-name", "PUT .*safetensors", "model-versions/create"]
)
def test_an_overloaded_server_is_transient(team, request_, status):
    team.refuses = (request_, status)
    with pytest.raises(TransientError):
        run_stage("register")


def test_an_outage_during_a_promotion_is_no_refusal(team):
    run_stage("register")
    assert len(team.client.search_logged_models(["1"])) == 1
    for request in ("GET .*safetensors", "GET .*MLmodel"):
        team.refuses = (request, 502)
        with pytest.raises(TransientError):
            capsight.Workspace().promote()
    assert capsight.Workspace().lineage("models:/capsight/1").audit == []


def test_runs_and_sweeps_are_found_among_many_experiments(team):
    first = SweepRun(team.client, "1", "rates", "capsight", {})
    with closing(sqlite3.connect(team.database)) as database, database:
        database.executemany(
            "INSERT INTO experiments (name, lifecycle_stage, creation_time, artifact_location) "
            "VALUES (?, 'active', 4000000000000, '')",
            [(f"theirs {number}",) for number in range(1100)],
        )
    run_stage("register")
    assert len(team.client.search_runs(["1"], "params.`train.steps` != ''")) == 1
    assert SweepRun(team.client, "1", "rates", "capsight", {}).run_id == first.run_id
    assert SweepRun(team.client, "1", "rates", "birds", {}).run_id != first.run_id
    with pytest.raises(CapsightError, match="No sweep"):
        trial_runs(team.client, "x' or '", None)


def test_another_project_and_a_changed_experiment(team, tmp_path, capsys):
    run_stage("register")
    theirs = shutil.copytree(team.root, tmp_path / "theirs")
    edit_params(theirs, {"train.seed": 9, "registry.name": "birds", "runtime.experiment": "old"})
    team.refuses = (".", 503)  # So that the run's record waits for `register`.
    run_stages(theirs, "pretrain", "evaluate captions")
    team.refuses = None
    team.client.delete_experiment(team.client.create_experiment("old"))
    for experiment in ("new", "newer"):
        edit_params(theirs, {"runtime.experiment": experiment})
        run_stages(theirs, "register")
    (run,) = capsight.Workspace(theirs).compare().runs
    assert (
        team.client.get_experiment(team.client.get_run(run["run_id"]).info.experiment_id).name
        == "new"
    )
    assert [run["run_id"] for run in capsight.Workspace().compare().runs] == [
        team.client.get_model_version_by_alias("capsight", "candidate").run_id
    ]


def test_a_name_belongs_to_one_project(team, tmp_path, capsys):
    def aliases(name):
        return team.client.get_registered_model(name).aliases

    run_stages(team.root, "register")
    before, other = aliases("capsight"), shutil.copytree(team.root, tmp_path / "other")
    edit_params(other, {"registry.project": "another"})
    with chdir(other):
        for command in ("stage register", "promote", "rollback"):
            assert main(command.split()) == 1
            assert "belongs to another project" in capsys.readouterr().err
    assert aliases("capsight") == before

    # A new workspace finds the usual name taken, and the usual address then means its own model.
    new = capsight.Workspace.create(tmp_path / "my shop", overrides=TINY)
    registry = load_config(new.root / "params.yaml").registry
    assert registry.name == f"capsight-my-shop-{registry.project[:6]}"
    edit_params(other, {"registry": registry.model_dump()})
    run_stages(other, "register")
    assert capsight.Workspace(other).promote().model == f"models:/{registry.name}/1"
    assert new.lineage("models:/capsight@champion").model == f"models:/{registry.name}/1"
    assert aliases("capsight") == before

    team.client.create_registered_model("unmarked")
    team.client.create_model_version("unmarked", "s3://team/model")
    late = capsight.Workspace.create(tmp_path / "late", config=_named(tmp_path, "unmarked"))
    assert load_config(late.root / "params.yaml").registry.name.startswith("unmarked-late-")

    first = capsight.Workspace.create(tmp_path / "first", config=_named(tmp_path, "free"))
    second = capsight.Workspace.create(tmp_path / "second", config=_named(tmp_path, "free"))
    names = [load_config(ws.root / "params.yaml").registry.name for ws in (first, second)]
    assert (names[0], names[1].startswith("free-second-")) == ("free", True)


def _named(folder, name):
    (folder / "named.yaml").write_text(f"registry: {{name: {name}}}")
    return folder / "named.yaml"


@pytest.mark.parametrize(
    ("ours", "theirs", "differs"),
    [
        (("a", "1", "/"), ("a", "2", "/x/"), False),
        (("a", "1", "/"), ("b", "1", "/"), True),
        ((None, "1", "/"), (None, "1", None), False),
        ((None, "1", "/"), (None, "2", None), True),
        ((None, "1", "/x/"), (None, "1", "/y/"), True),
        (("a", None, None), (None, "1", None), True),
        ((None, None, "/"), (None, "1", "/"), False),
        (("a", "1", "/"), (None, None, None), False),
    ],
)
def test_a_project_is_known_by_its_id_or_else_by_its_git(ours, theirs, differs):
    assert Project(*ours).differs_from(Project(*theirs)) == differs
