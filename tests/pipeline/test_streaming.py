"""Streaming through the real stages."""

import subprocess

import pytest
import torch

from capsight.inference.bundle import Bundle
from capsight.utils.subprocesses import tool_environment
from support import TINY, commit_all, edit_params, run_stages, set_flags, sh
from team_servers import free_ports

pytestmark = [pytest.mark.pipeline, pytest.mark.survival]
SETTINGS = TINY | {
    "train.streaming": {"enabled": True, "lanes": 2},
    "train": {"steps": 4, "micro_batch_size": 4, "precision": "fp32"},
    "optimizer.name": "sgd",
    "runtime.device": "cpu",
}


def on_both(*roots):
    (port,), ranks = free_ports(1), []
    for rank, root in enumerate(roots):
        place = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        environment = tool_environment() | {key: str(value) for key, value in place.items()}
        command = ["capsight", "stage", "pretrain"]
        ranks.append(
            subprocess.Popen(command, cwd=root, env=environment, stderr=subprocess.PIPE, text=True)
        )
    try:
        return [rank.communicate(timeout=300)[1] for rank in ranks], [
            rank.returncode for rank in ranks
        ]
    finally:
        for item in ranks:
            item.kill()


def test_a_clone_with_no_data_trains_and_resumes_beside_the_first_host(tmp_path):
    first, second, remote = (tmp_path / name for name in ("first", "second", "remote"))
    sh("capsight", "init", first, *set_flags(SETTINGS), cwd=tmp_path)
    sh("dvc", "remote", "add", "--default", "store", remote, cwd=first)
    sh("dvc", "repro", "tokenize", cwd=first)
    sh("dvc", "push", cwd=first)
    commit_all(first)
    sh("git", "clone", first, second, cwd=tmp_path)

    urls = {"runtime.streaming.url": "dvc", "runtime.resume.url": "dvc"}
    edit_params(first, urls | {"runtime.time_limit_minutes": 1e-6})
    said, statuses = on_both(first, second)
    assert (statuses, "step 1 is saved" in said[0]) == ([1, 1], True), said
    assert len(list(remote.glob("checkpoints/*/step-000000001/checkpoint.json"))) == 1
    edit_params(first, {"runtime.time_limit_minutes": None})
    said, statuses = on_both(first, second)
    assert (statuses, "Resuming from step 1," in said[0]) == ([0, 0], True), said
    assert not list(second.glob("artifacts/*/train-*")) + list(remote.glob("checkpoints/*/*"))
    streamed = dict(Bundle.load(first / "artifacts/model").network.named_parameters())

    sh("dvc", "pull", "--force", "--allow-missing", cwd=second)
    run_stages(second, "pretrain")
    local = dict(Bundle.load(second / "artifacts/model").network.named_parameters())
    torch.testing.assert_close(streamed, local, rtol=1e-3, atol=1e-4)


def test_a_loader_workers_error_ends_capsight_run_and_names_the_remedy(tmp_path):
    found = {"runtime.streaming.url": str(tmp_path / "empty"), "runtime.workers": 1}
    sh("capsight", "init", "ws", *set_flags(SETTINGS | found), cwd=tmp_path)
    said = sh("capsight", "run", cwd=tmp_path / "ws", succeeds=False, timeout=240).stderr
    assert "prepared/train-00000.arrow does not exist. Copy artifacts/ there again." in said
