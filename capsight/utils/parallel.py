"""An ordered map over worker processes that reads no further ahead than it must."""

import atexit
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from capsight.errors import ResourceError
from capsight.utils.interrupts import end_with_parent, starting_workers
from capsight.utils.process import claim_process

Item = TypeVar("Item")
Result = TypeVar("Result")
CORES = "CAPSIGHT_CORES"
"""The variable that gives a run its share of them."""


class WorkerDiedError(ResourceError):
    pass


def usable_cores() -> int:
    if share := os.environ.get(CORES):
        return int(share)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_processes(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    # Spawned, since a fork would copy the threads and sockets of a remote file system.
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), _start_worker, (os.getpid(),)
    )
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            with starting_workers():
                pending.append(pool.submit(work, item))
            if len(pending) > workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise WorkerDiedError(
            "A worker process died, most likely for lack of memory. Lower runtime.workers and "
            "run again: finished work is kept."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(parent: int) -> None:
    claim_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    end_with_parent(parent)


@atexit.register
def end_stray_workers() -> None:
    """Kills loader workers. After a crash, Python would ask them to end and wait for ever."""
    for worker in multiprocessing.active_children():
        if worker.daemon:
            worker.kill()
