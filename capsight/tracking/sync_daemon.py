"""A process that sends an event log to MLflow while training goes on, and samples the machine.

Not a thread: a request that hangs could not be ended, and the loader forks.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from capsight.errors import Paused, error_line
from capsight.tracking.address import StoreAddress
from capsight.tracking.event_log import SYSTEM, EventLog
from capsight.utils.interrupts import ignore_interrupts
from capsight.utils.process import claim_process, import_quickly
from capsight.utils.secrets import without_secrets
from capsight.utils.terminal import report

_SECONDS_BETWEEN_ROUNDS, _SECONDS_BETWEEN_SAMPLES, _SECONDS_TO_FINISH = 2, 5, 60
# It tries again by itself.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


@contextlib.contextmanager
def tracked(event_log: EventLog, store: StoreAddress) -> Iterator[None]:
    """The run ends as the block does. What is still waiting then stays in the event log."""
    command = [sys.executable, "-P", "-m", __name__, str(event_log.folder), str(store.home)]
    daemon = subprocess.Popen(
        command, stdin=subprocess.PIPE, env=os.environ | _IMPATIENT, start_new_session=True
    )
    status = "FAILED"
    try:
        yield
        status = "FINISHED"
    except BaseException as error:
        status = "KILLED" if isinstance(error, KeyboardInterrupt | Paused) else status
        raise
    finally:
        event_log.end(status)
        daemon.communicate(b".")
        if event_log.is_waiting():
            report(
                f"warning: some of this run has not reached MLflow. It is in {event_log.folder}, "
                "and the next attempt or the stage `register` delivers it."
            )


def _await_the_end(event_log: EventLog, ended: threading.Event) -> None:
    if not os.read(sys.stdin.fileno(), 1):
        event_log.end("KILLED")
    ended.set()
    time.sleep(_SECONDS_TO_FINISH)
    os._exit(1)


def _monitors() -> list[Any]:
    """MLflow's own; its thread around them gives up at the first outage."""
    from mlflow.system_metrics.metrics import cpu_monitor, disk_monitor, network_monitor

    monitors: list[Any] = [
        cpu_monitor.CPUMonitor(),
        disk_monitor.DiskMonitor(),
        network_monitor.NetworkMonitor(),
    ]
    with contextlib.suppress(ImportError, RuntimeError):
        from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor

        monitors.append(GPUMonitor())
    return monitors


def _sample(event_log: EventLog, monitors: list[Any], ended: threading.Event) -> None:
    seconds = os.environ.get("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL") or _SECONDS_BETWEEN_SAMPLES
    # At least once: a short run may be over before MLflow is imported.
    for step in itertools.count(len(event_log.read(SYSTEM)[0])):
        metrics: dict[str, float] = {}
        for monitor in monitors:
            monitor.collect_metrics()
            metrics |= {f"system/{k}": value for k, value in monitor.aggregate_metrics().items()}
            monitor.clear_metrics()
        with contextlib.suppress(OSError):
            event_log.add(SYSTEM, step=step, metrics=metrics)
        if ended.wait(float(seconds)):
            return


def _keep_in_sync(event_log: EventLog, store: StoreAddress) -> None:
    claim_process()
    ignore_interrupts()
    ended = threading.Event()
    threading.Thread(target=_await_the_end, args=(event_log, ended), daemon=True).start()
    sync = import_quickly("capsight.tracking.sync").sync

    sampler = threading.Thread(target=_sample, args=(event_log, _monitors(), ended), daemon=True)
    sampler.start()
    is_up: bool | None = None
    while True:
        if is_last := ended.is_set():
            sampler.join()
        try:
            if event_log.is_waiting():
                sync(event_log, store, is_known_store=bool(is_up))
                if is_up is False:
                    report("MLflow is reachable again, and has all of this run so far.")
                is_up = True
        except Exception as error:  # Each database and HTTP client has exceptions of its own.
            if is_up is not False:
                cause = without_secrets(error_line(error))[:300]
                report(f"warning: training goes on without MLflow, and keeps its record ({cause}).")
            is_up = False
        if is_last:
            return
        ended.wait(_SECONDS_BETWEEN_ROUNDS)


if __name__ == "__main__":
    _keep_in_sync(EventLog(Path(sys.argv[1])), StoreAddress(Path(sys.argv[2])))
