"""Runs one piece of work on several ranks of this machine, through torch's elastic launcher."""

import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch

from capsight.config.sections.runtime import RuntimeConfig
from capsight.errors import CapsightError, TransientError, explained_os_error
from capsight.models.hardware import choose_hardware
from capsight.training.distributed.world import joined, require_gpus
from capsight.training.faults import TRAINING_MEMORY, explained_faults
from capsight.utils.interrupts import as_soon_as, end_with_parent, interrupt_once, uninterrupted
from capsight.utils.outcomes import KilledError, RankLostError, recorded_error, recording_outcome
from capsight.utils.parallel import end_stray_workers, usable_cores
from capsight.utils.process import claim_process, scoped_environment, without_logging
from capsight.utils.terminal import Report, is_debugging, report

Work = Callable[[Report], None]
"""A rank's work, which finds its place with `current_world`."""
STOP_FILE = "stop"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
# The ranks meet through a file: torch's own store would listen on every interface.
_ENVIRONMENT = ON_LOOPBACK | {
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


_LIKELY_CAUSES = {
    "SIGKILL": f"If memory ran out: {TRAINING_MEMORY}",
    "SIGABRT": "NCCL aborts a rank that has waited runtime.rank_timeout_minutes for another, so "
    "look for the rank that hung. Its own message is above.",
}


def local_ranks(runtime: RuntimeConfig) -> int:
    on_gpus = choose_hardware(runtime.device).device.type == "cuda"
    if runtime.devices == "all":
        return torch.cuda.device_count() if on_gpus else 1
    if on_gpus:
        require_gpus(runtime.devices)
    return runtime.devices


def run_rank(work: Work, runtime: RuntimeConfig, meeting: Path, log: Report) -> None:
    """The outcome is left beside the file that the ranks meet through."""
    with (
        recording_outcome(meeting.with_name(f"{os.environ['RANK']}.json")),
        explained_faults(TRAINING_MEMORY),
        explained_os_error(),
        joined(runtime, meeting.as_uri()),
    ):
        work(log)


def rank_errors(scratch: Path) -> list[BaseException]:
    """The errors by rank, but those that only saw another one go come last."""
    outcomes = sorted(scratch.glob("[0-9]*.json"), key=lambda path: int(path.stem))
    errors = filter(None, map(recorded_error, outcomes))
    return sorted(errors, key=lambda e: isinstance(e, KeyboardInterrupt | TransientError))


def until_done(
    launch: Callable[[], Any], scratch: Path, meanwhile: Callable[[], Any] = bool
) -> None:
    """Runs a launcher in a thread, since in the main one it would abort its ranks on Ctrl-C."""
    with uninterrupted() as signals, ThreadPoolExecutor(1) as thread:
        running, is_done = thread.submit(launch), False
        while not is_done:
            is_done = bool(wait([running], timeout=0.1).done)
            meanwhile()
            if signals:
                (scratch / STOP_FILE).touch()
        if not signals:
            running.result()


def run_locally(work: Work, runtime: RuntimeConfig, ranks: int) -> None:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // ranks))}
    with tempfile.TemporaryDirectory() as name, scoped_environment(_ENVIRONMENT | threads):
        scratch = Path(name)
        (scratch / "work").write_bytes(pickle.dumps((work, runtime)))
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(name),
            rdzv_backend="c10d",
            rdzv_endpoint=str(scratch / "rendezvous"),
            rdzv_configs={"store_type": "file"},
            local_addr="127.0.0.1",
        )
        launch, parent = elastic_launch(config, sys.executable), str(os.getpid())
        try:
            with without_logging():
                until_done(lambda: launch("-P", "-m", __name__, name, parent), scratch)
        except ChildFailedError as error:
            raise _root_cause(rank_errors(scratch), error.failures) from error


def _root_cause(errors: list[BaseException], failures: dict[int, Any]) -> BaseException:
    """The first real error. Once a rank has failed, the launcher interrupts the others."""
    causes = [
        e for e in errors if not isinstance(e, KeyboardInterrupt | RankLostError | KilledError)
    ]
    ended = sorted(failures.items(), key=lambda item: item[1].exitcode == -signal.SIGTERM)
    killed = [
        TransientError(
            f"Rank {rank} was ended by {failure.signal_name()}. Run the same command again to go "
            f"on. {_LIKELY_CAUSES.get(failure.signal_name(), '')}".rstrip()
        )
        for rank, failure in ended
        if failure.exitcode < 0
    ]
    stopped = sorted(errors, key=lambda e: isinstance(e, KeyboardInterrupt))
    unknown = CapsightError("A rank failed. Its own message is above.")
    return [*causes, *killed, *stopped, unknown][0]


def _run_as_rank(scratch: Path, parent: int) -> None:
    claim_process()
    end_with_parent(parent)
    work, runtime = pickle.loads((scratch / "work").read_bytes())
    interrupt_once()
    as_soon_as((scratch / STOP_FILE).exists, lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        run_rank(work, runtime, scratch / "group", report)
    except BaseException as error:
        if is_debugging() or not isinstance(error, CapsightError | KeyboardInterrupt):
            traceback.print_exc()
        end_stray_workers()
        os._exit(1)  # Python's own exit would wait on the broken group.


if __name__ == "__main__":
    _run_as_rank(Path(sys.argv[1]), int(sys.argv[2]))
