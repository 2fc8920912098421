import os
import signal
import subprocess

import psutil
import pytest
from mlflow import MlflowClient

from capsight.inference.bundle import Bundle
from capsight.utils.subprocesses import stop_with_descendants, tool_environment
from running import are_gone
from support import TINY, set_flags, sh


@pytest.mark.pipeline
def test_ctrl_c_ends_a_run_and_leaves_a_checkpoint_and_no_process(tmp_path):
    sh("capsight", "init", *set_flags(TINY), cwd=tmp_path)
    params = (tmp_path / "params.yaml").read_bytes()
    with subprocess.Popen(
        ["capsight", "run", "--set", "train.steps=100000", "--set", "runtime.workers=1"],
        cwd=tmp_path,
        env=tool_environment(),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as run:
        try:
            assert any("step 2/" in line for line in run.stderr)
            family = psutil.Process(run.pid).children(recursive=True)
            os.killpg(run.pid, signal.SIGINT)  # As a terminal does, to the group made above.
            _, said = run.communicate(timeout=120)
        finally:
            stop_with_descendants(run)

    assert run.returncode == 130
    assert "Traceback" not in said
    assert are_gone(family), family
    assert (tmp_path / "params.yaml").read_bytes() == params
    (record,) = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").search_runs(["1"])
    assert record.info.status == "KILLED"
    (checkpoint,) = (tmp_path / ".capsight/interrupted").iterdir()
    assert Bundle.load(checkpoint).optimizer_state["updates_done"] >= 2
