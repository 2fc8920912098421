import sys
import threading
from contextlib import ExitStack

import pytest

from capsight.config.sections.runtime import RuntimeConfig
from capsight.pipeline.runs.shares import core_share, reserved_gpus, usual_jobs
from support import sh


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CAPSIGHT_CORES", "24")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5,7")
    monkeypatch.delenv("OMP_NUM_THREADS")


@pytest.mark.parametrize(
    ("runtime", "jobs", "cores", "threads"),
    [
        ({}, 3, 8, 8),
        ({"devices": 2}, 3, 16, 8),
        ({"devices": "all"}, 3, 24, 8),
        ({"device": "cpu", "devices": 2}, 3, 8, 4),
        ({}, 100, 1, 1),
    ],
)
def test_cores_follow_from_the_jobs_and_the_devices(runtime, jobs, cores, threads):
    share = core_share(RuntimeConfig(**runtime), jobs)
    assert share == {"CAPSIGHT_CORES": str(cores), "OMP_NUM_THREADS": str(threads)}


def test_each_run_has_gpus_of_its_own_or_waits():
    waits, third = threading.Event(), []

    def run():
        with reserved_gpus(RuntimeConfig(), lambda _: waits.set()) as found:
            third.append(found)

    with reserved_gpus(RuntimeConfig(), print) as first:
        with ExitStack() as stack:
            second = stack.enter_context(reserved_gpus(RuntimeConfig(devices=2), print))
            assert stack.enter_context(reserved_gpus(RuntimeConfig(device="cpu"), print)) == {}
            (thread := threading.Thread(target=run)).start()
            assert waits.wait(30)
        thread.join()
    assert [item["CUDA_VISIBLE_DEVICES"] for item in (first, second, *third)] == ["2", "5,7", "5"]
    assert usual_jobs() == 3


def test_importing_the_forked_stages_does_not_touch_cuda(tmp_path):
    program = """
import torch
touched = []
for name in ("is_available", "device_count", "init", "current_device", "get_device_capability"):
    setattr(torch.cuda, name, lambda *_, name=name: touched.append(name))
from capsight.pipeline.runs import forking
from capsight.config.loading import config_from_presets
forking.import_stages(config_from_presets(["search"], {}))
assert forking.run_forked("register", "--help", {}) == 0
assert touched == [], touched
"""
    sh(sys.executable, "-c", program, cwd=tmp_path)
