"""Real kills, outages and clusters, each against one unbroken run."""

import json
import os
import re
import shutil
import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest
from mlflow import MlflowClient

from capsight.config.params_writer import render_params
from capsight.pipeline.dvc.locks import RWLOCK
from capsight.utils.files import folder_digest
from capsight.workspace.servers.local import is_listening
from running import STAGE, are_gone, copy_of, held_still, only_run, running, until
from support import TINY, set_flags, sh, tiny_config

pytestmark = [pytest.mark.pipeline, pytest.mark.survival]
SETTINGS = {
    "evaluate.shapes": None,
    "model.head.dropout": 0.2,
    # As two ranks split it, so that they can be compared with one.
    "train": {"steps": 60, "micro_batch_size": 4},
    "runtime": {"log_every": 4, "validate_every": 25, "device": "cpu"},
    "runtime.resume.every_steps": 7,
}
# That of step 14 waits for that of step 7, which is written in the background.
AFTER_A_WHOLE_CHECKPOINT = "step 16/"


def set_params(root, overrides):
    (root / "params.yaml").write_text(render_params(tiny_config(SETTINGS, overrides)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def has_checkpoint(root):
    return any(root.glob(".capsight/runs/*/checkpoints/step-*"))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    root = tmp_path_factory.mktemp("template")
    sh("capsight", "init", *set_flags(TINY | SETTINGS), cwd=root)
    sh("dvc", "repro", "tokenize", cwd=root)
    return root


@pytest.fixture(scope="module")
def unbroken(template, tmp_path_factory):
    root = copy_of(template, tmp_path_factory.mktemp("unbroken"))
    sh(*STAGE, cwd=root)
    return root


@pytest.fixture
def root(template, tmp_path):
    return copy_of(template, tmp_path)


def assert_as(root, unbroken):
    assert folder_digest(root / "artifacts/model") == folder_digest(unbroken / "artifacts/model")
    assert only_run(root) == only_run(unbroken)


def assert_near(root, unbroken):
    """Batch norm's averages are one rank's, so only training can be compared."""
    (status, value), (_, expected) = only_run(root), only_run(unbroken)
    assert (status, [point[:2] for point in value]) == (
        "FINISHED",
        [point[:2] for point in expected],
    )
    losses = [
        [v for name, _, v in points if name == "train/loss"][:3] for points in (value, expected)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_dvc_repro_goes_on_after_kill_9_and_after_dvc_alone_is_ended(root, unbroken):
    with running("dvc", "repro", "pretrain", cwd=root) as first:
        first.awaits(AFTER_A_WHOLE_CHECKPOINT)
        first.crash()
    assert json.loads((root / RWLOCK).read_text())["write"]
    set_params(root, {"runtime.workers": 1})
    with running("dvc", "repro", "pretrain", cwd=root) as second:
        second.awaits("images/s")
        family = second.family()
        with held_still(second.stage()):
            second.process.terminate()
            second.process.wait(timeout=60)
        until(lambda: are_gone(family))
        assert "Resuming from step" in second.said
        assert "Stopped after step" in second.said, second.said
        step = re.search(r"Stopped after step (\d+)", second.said)[1]
    assert only_run(root)[0] == "KILLED"
    assert f"Resuming from step {step}," in sh("dvc", "repro", "pretrain", cwd=root).output
    assert_as(root, unbroken)


def test_the_flow_clears_a_stale_lock_and_retries_a_killed_stage(root, unbroken):
    # After a reboot, the id of the DVC that crashed may be a live process's.
    holder = {"pid": os.getpid(), "cmd": "dvc repro"}
    (root / RWLOCK).write_text(json.dumps({"write": {"artifacts/model": holder}, "read": {}}))
    os.utime(root / RWLOCK, (0, 0))
    with running("capsight", "run", cwd=root) as flow:
        until(lambda: has_checkpoint(root))
        flow.stage().kill()
        flow.ends(0)
    for text in ("which a crash had left", "Retry 1", "Resuming from step", "is version 1"):
        assert text in flow.said
    assert_as(root, unbroken)
    assert list((root / ".capsight/runs").iterdir()) == []


def test_a_changed_setting_begins_anew_and_a_diverged_run_registers_nothing(root):
    set_params(root, {"runtime.time_limit_minutes": 1e-6})
    assert "step 1 is saved" in sh(*STAGE, cwd=root, succeeds=False).output
    set_params(root, {"optimizer.lr": 1e30})
    said = sh("dvc", "repro", cwd=root, succeeds=False).output
    assert "differs in optimizer.lr." in said
    assert "Resuming" not in said
    assert re.search(r"diverged: .* at step \d, whose batch holds \S+\.png", said)
    client = MlflowClient(f"sqlite:///{root}/mlflow.db")
    assert [run.info.status for run in client.search_runs(["1"])] == ["FAILED", "KILLED"]
    assert client.search_registered_models() == []


class Gate(ThreadingTCPServer):
    """Before a real server. Shut, it takes connections and says nothing, the worst of outages."""

    daemon_threads, state, target = True, "refusing", 0

    class Handler(BaseRequestHandler):
        def handle(self):
            gate = self.server
            with suppress(OSError), socket.create_connection(("127.0.0.1", gate.target)) as inner:
                threading.Thread(target=gate.pump, args=(inner, self.request), daemon=True).start()
                gate.pump(self.request, inner)

    def pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                until(lambda: self.state != "silent")
                if self.state == "refusing":
                    break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def gated_mlflow(root):
    with Gate(("127.0.0.1", 0), Gate.Handler) as gate:
        threading.Thread(target=gate.serve_forever, args=(0.05,), daemon=True).start()
        gate.target = free_port()
        command = ("mlflow", "server", "--host", "127.0.0.1", "--port", str(gate.target))
        options = ("--workers", "1", "--backend-store-uri", f"sqlite:///{root}/mlflow.db")
        quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        try:
            with running(*command, *options, cwd=root, env=quiet, name="mlflow"):
                until(lambda: is_listening(f"http://127.0.0.1:{gate.target}"))
                yield gate, {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{gate.server_address[1]}"}
        finally:
            gate.shutdown()


def test_training_never_waits_for_mlflow_and_its_record_arrives_whole(root, unbroken):
    with gated_mlflow(root) as (gate, environment):
        with running("dvc", "repro", cwd=root, env=environment) as repro:
            repro.awaits("step 4/")
            with held_still(repro.stage()):
                repro.awaits("training goes on without MLflow")
                gate.state = "open"
                repro.awaits("MLflow is reachable again")
                gate.state = "silent"
            repro.awaits("step 60/60  validation")
            status, so_far = only_run(root)
            gate.state = "refusing"
            repro.ends(255)
        assert status == "RUNNING"
        assert 0 < len(so_far) < len(only_run(unbroken)[1])
        assert "has not reached MLflow" in repro.said
        assert "failed to reproduce 'register'" in repro.said
        gate.state = "open"
        said = sh("dvc", "repro", cwd=root, env=environment).output
    assert re.findall(r"Running stage '(.*)':", said) == ["code", "register"]
    assert_as(root, unbroken)
    (run,) = MlflowClient(f"sqlite:///{root}/mlflow.db").search_runs(["1"])
    assert "system/cpu_utilization_percentage" in run.data.metrics


def test_a_rank_that_dies_fails_the_run_and_two_hosts_finish_it(root, unbroken):
    set_params(root, {"runtime.devices": 2})
    with running(*STAGE, cwd=root) as stage:
        stage.awaits(AFTER_A_WHOLE_CHECKPOINT)
        with held_still(stage.family("launcher")[1]) as rank:
            assert stage.listens_beyond_loopback() == []
            family = stage.family()
            rank.kill()
        stage.ends(1)
    assert "error: Rank 1 was ended by SIGKILL" in stage.said
    assert are_gone(family)

    def host(number):
        place = ("--nnodes", "2", "--node-rank", str(number), "--master-addr", "127.0.0.1")
        # The ranks' output is kept apart from torchrun's. That logs a harmless traceback when the
        # first host, which holds its store, leaves the exit barrier before the second.
        output = ("--log-dir", f"host{number}", "--redirects", "3")
        command = ("torchrun", *place, *output, "--master-port", str(port), "--no-python", *STAGE)
        return running(*command, cwd=root, env={"GLOO_SOCKET_IFNAME": "lo"}, name=f"host{number}")

    def rank_output(number):
        logs = sorted((root / f"host{number}").rglob("std*.log"))
        assert [log.name for log in logs] == ["stderr.log", "stdout.log"]
        return "".join(log.read_text() for log in logs)

    port = free_port()
    with host(0) as first, host(1) as second:
        statuses = [agent.process.wait(timeout=300) for agent in (first, second)]
    assert statuses == [0, 0], (first.said, second.said, rank_output(0), rank_output(1))
    assert "Resuming from step" in rank_output(0)
    assert "step" not in rank_output(1)
    for noise in ("Traceback", "FutureWarning"):
        assert noise not in rank_output(0) + rank_output(1)
    assert "has finished already" in sh("dvc", "repro", "pretrain", cwd=root).output
    assert_near(root, unbroken)


def test_ray_prepares_the_same_shards_and_restarts_a_lost_worker(root, unbroken):
    set_params(root, {"runtime": {"devices": 2, "ray": {"enabled": True}}})
    shutil.rmtree(root / "artifacts/prepared")
    sh("capsight", "stage", "prepare", cwd=root)
    prepared = [folder_digest(item / "artifacts/prepared") for item in (root, unbroken)]
    assert prepared[0] == prepared[1]
    with running(*STAGE, cwd=root) as stage:
        until(lambda: has_checkpoint(root) or stage.process.poll() is not None)
        with held_still(stage.family("RayTrainWorker")[-1]) as worker:
            assert stage.listens_beyond_loopback() == []
            worker.kill()
        stage.ends(0)
    assert "Resuming from step" in stage.said
    assert "2 ranks of CPU" in stage.said
    assert_near(root, unbroken)


@pytest.mark.parametrize("on_ray", [False, True])
def test_sigterm_makes_all_ranks_checkpoint_and_leave(root, on_ray):
    ranks = {"devices": 2, "shard_optimizer": True, "ray": {"enabled": on_ray}}
    never = {"validate_every": 10**6, "resume": {"every_steps": None, "every_seconds": None}}
    set_params(root, {"train.steps": 10**6, "runtime": ranks | never | {"workers": 1}})
    with running(*STAGE, cwd=root) as stage:
        stage.awaits("step 4/")
        family = stage.family()
        stage.process.terminate()
        stage.ends(130)
    until(lambda: are_gone(family), seconds=30)
    assert int(re.search(r"Stopped after step (\d+)", stage.said)[1]) >= 4
    assert only_run(root)[0] == "KILLED"


def test_the_doctor_estimates_a_run_and_names_what_is_wrong(root):
    (root / RWLOCK).write_text('{"write": {"artifacts/mo')
    address = f"http://me:a-password@127.0.0.1:{free_port()}"
    flags = set_flags({"train": {"epochs": 10**12, "checkpoint_every": 1}, "runtime.workers": 2})
    done = sh(
        *("capsight", "doctor", "--json", *flags),
        cwd=root,
        env={"MLFLOW_TRACKING_URI": address},
        succeeds=False,
    )
    report = json.loads(done.stdout)
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert {name for name in statuses if statuses[name] == "error"} == {"disk", "MLflow"}
    assert (statuses["DVC"], statuses["precision"], statuses["shared memory"]) == (
        "warning",
        "ok",
        "ok",
    )
    needs = report["estimate"]
    assert (needs["steps"], needs["shared_memory_bytes"]) == (6 * 10**12, 2 * 2 * 8 * 48 * 48 * 3)
    assert needs["seconds"] == pytest.approx(needs["steps"] * 8 / needs["images_per_second"])
    assert "a-password" not in done.output
