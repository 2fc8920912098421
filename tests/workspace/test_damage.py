"""Damaged state is named, and mended where that is safe."""

import json
import shutil
import sqlite3
import sys

import mlflow
import pytest

import capsight
from capsight.cli.main import main
from capsight.errors import CapsightError, TransientError
from capsight.tracking.address import StoreAddress
from capsight.tracking.store import open_store
from support import TINY, edit_params, run_stages
from team_servers import free_ports

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("damage")]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    settings = TINY | {"evaluate.shapes": None}
    root = capsight.Workspace.create(tmp_path_factory.mktemp("damage"), overrides=settings).root
    stages = ("generate", "prepare", "vocabulary", "tokenize", "pretrain", "evaluate captions")
    run_stages(root, *stages, "register")
    return root


@pytest.fixture
def root(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "copy"))
    return tmp_path / "copy"


def overwrite(path, share, content):
    with path.open("r+b") as file:
        file.seek(int(share * path.stat().st_size))
        file.write(content)


def truncate(path, share=0.5):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


@pytest.mark.parametrize("share", [0, 0.0001, 0.5])
@pytest.mark.parametrize("command", ["compare", "promote", "run", "stage register", "up"])
def test_a_truncated_database_is_named(root, capsys, command, share, monkeypatch):
    # So that `up` has no Prefect server to start first.
    monkeypatch.setattr(
        "capsight.workspace.servers.local.configured_prefect_api", lambda: "http://"
    )
    truncate(root / "mlflow.db", share)
    assert main(command.split()) == 1
    assert "mlflow.db: MLflow's database is damaged" in capsys.readouterr().err


def test_the_doctor_reads_the_whole_database(root, monkeypatch):
    (root / "params.yaml").write_text("data: {path: absent}")  # So that no time is estimated.
    assert capsight.Workspace(root).doctor().failed == ["run"]
    overwrite(root / "mlflow.db", 0.25, b"\xff" * 2**15)
    assert capsight.Workspace(root).doctor().failed == ["run", "MLflow"]


def test_only_an_outage_of_the_store_is_transient(root, monkeypatch):
    from sqlalchemy import create_engine, text

    engine = create_engine(f"sqlite:///{root}/mlflow.db", connect_args={"timeout": 0})

    def error_of(statement):
        with (
            pytest.raises(CapsightError) as caught,
            open_store(StoreAddress(root)),
            engine.begin() as found,
        ):
            found.execute(text(statement))
        return caught.value

    assert not isinstance(error_of("Max retries exceeded"), TransientError)
    holder = sqlite3.connect(root / "mlflow.db")
    holder.execute("BEGIN IMMEDIATE")
    assert isinstance(error_of("DELETE FROM tags"), TransientError)
    holder.close()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_ports(1)[0]}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(TransientError):
        capsight.Workspace(root).compare()


@pytest.mark.parametrize("content", [b"\xff" * 64, b"\x07" * 64, bytes(256)])
@pytest.mark.parametrize("share", [0.15, 0.4, 0.7])
def test_an_overwritten_token_shard_is_named(root, capsys, share, content):
    overwrite(root / "artifacts/tokens/train-00000.arrow", share, content)
    assert main(["stage", "pretrain"]) == 1
    assert "tokens/train-00000.arrow: this shard is missing or damaged" in capsys.readouterr().err


def test_an_overwritten_image_names_its_shard(root, capsys):
    overwrite(root / "artifacts/prepared/val-00000.arrow", 0.3, bytes(3000))
    assert main(["stage", "evaluate", "captions"]) == 1
    assert "prepared/val-00000.arrow: this shard is" in capsys.readouterr().err


def test_a_run_resumes_though_its_headers_are_truncated(root, capsys):
    shutil.rmtree(root / ".capsight/runs")
    params = (root / "params.yaml").read_text()
    edit_params(root, {"runtime.time_limit_minutes": 1e-6})
    assert main(["stage", "pretrain"]) == 1
    (root / "params.yaml").write_text(params)
    (state,) = (root / ".capsight/runs").iterdir()
    for name in ("run.json", "spool/spool.json", "spool/delivered.json"):
        truncate(state / name)
    weights = root / "artifacts/model/weights.safetensors"
    unbroken = weights.read_bytes()
    assert main(["stage", "pretrain"]) == 0
    said = capsys.readouterr().err
    for text in ("run.json was damaged", "spool.json is damaged", "Resuming from step 1,"):
        assert text in said
    assert (
        weights.read_bytes(),
        json.loads((state / "run.json").read_text())["format_version"],
    ) == (unbroken, 2)


def test_a_downloaded_version_loads_unless_its_weights_are_damaged(template, tmp_path):
    (stored,) = template.glob("mlruns/**/MLmodel")
    folder = mlflow.artifacts.download_artifacts(str(stored.parent), dst_path=str(tmp_path))
    image = template / "data/scenes/captioned/val/000000.png"
    assert capsight.load(folder).caption(image) == capsight.load(
        template / "artifacts/model"
    ).caption(image)
    (weights,) = tmp_path.rglob("weights.safetensors")
    overwrite(weights, 0.5, b"\x01")
    path = [*sys.path]
    for load in (capsight.load, mlflow.pyfunc.load_model):
        with pytest.raises(CapsightError, match="not those that were registered"):
            load(folder)
    sys.path[:] = path  # MLflow puts the version's code in front.


def test_debug_shows_the_cause(root, capsys):
    truncate(root / "artifacts/model/bundle.json")
    command = ["embed", "artifacts/model", "data/scenes/captioned/val", "--out", "a.npy"]
    for arguments in (command, [*command, "--debug"], ["--debug", *command]):
        assert main(arguments) == 1
        said = capsys.readouterr().err
        assert "error: artifacts/model/bundle.json, line" in said
        assert ("Traceback" in said) == ("JSONDecodeError" in said) == ("--debug" in arguments)
