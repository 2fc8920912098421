"""A workspace whose training is watched, and interfered with, while it runs."""

import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
from mlflow import MlflowClient

from capsight.training.running_metrics import is_timing
from capsight.utils.subprocesses import stop_with_descendants, tool_environment

STAGE = ("capsight", "stage", "pretrain")
_LOOPBACK = ("127.0.0.1", "::1")


def copy_of(template, root):
    return shutil.copytree(template, root, dirs_exist_ok=True)


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


class Running:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def said(self):
        return self._log.read_text()

    def awaits(self, text):
        until(lambda: self.process.poll() is not None or text in self.said)
        assert text in self.said, self.said

    def family(self, marked=""):
        """Its descendants whose command holds that text, the oldest first."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            try:
                found += [process] * (marked in " ".join(process.cmdline()))
            except psutil.Error:
                continue
        return sorted(found, key=lambda process: (process.create_time(), process.pid))

    def stage(self):
        """Neither the shell that DVC runs it with, nor a worker that it has forked."""
        named = self.family(" ".join(STAGE))
        return next(item for item in named if item.name() not in ("sh", "dash", "bash"))

    def listens_beyond_loopback(self):
        found = listeners([psutil.Process(self.process.pid), *self.family()])
        return [(name, ip) for name, ip in found if not ip.endswith(_LOOPBACK)]

    def crash(self):
        """Parents first: one that saw its child die would begin to clean up."""
        for process in (self.process, *self.family()):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def ends(self, code):
        assert self.process.wait(timeout=300) == code, self.said
        assert "Traceback" not in self.said, self.said


@contextmanager
def running(*command, cwd, env=None, name="running"):
    log = cwd / f"{name}.log"
    with log.open("w") as file:
        environment = tool_environment() | (env or {})
        process = subprocess.Popen(
            command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        yield Running(process, log)
    finally:
        stop_with_descendants(process)


@contextmanager
def held_still(process):
    """So that a short run cannot outrun the test."""
    process.suspend()
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def listeners(processes):
    """Names and addresses. A process may end while it is looked at."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            name, connections = process.name(), process.net_connections()
            found += [(name, c.laddr.ip) for c in connections if c.status == psutil.CONN_LISTEN]
    return found


def are_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def only_run(root):
    """Its status, and its points but for those that the clock decides."""
    client = MlflowClient(f"sqlite:///{root}/mlflow.db")
    (run,) = client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )
    points = [
        (name, point.step, 0 if is_timing(name) else point.value)
        for name in run.data.metrics
        if not name.startswith(("system/", "eval/"))
        for point in client.get_metric_history(run.info.run_id, name)
    ]
    return run.info.status, sorted(points)
