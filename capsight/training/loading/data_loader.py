"""Loader workers: items made ahead of time, and one clear error when a worker dies."""

import multiprocessing
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from capsight.errors import CapsightError
from capsight.training.distributed.world import ranks_on_this_host
from capsight.training.faults import SharedMemoryError, WorkerLostError
from capsight.utils.interrupts import ignore_interrupts, starting_workers
from capsight.utils.parallel import usable_cores

Item = TypeVar("Item")
_SECONDS_TO_DIE = 2


def choose_workers(requested: int | None, device: torch.device, ranks: int | None = None) -> int:
    """The number of loader workers. On a small CPU they would only take the model's cores."""
    if requested is not None:
        return requested
    cores = max(1, usable_cores() // (ranks or ranks_on_this_host()))
    return min(cores - 1, 16) if device.type == "cuda" else cores // 8


class _Items(Dataset[Any], Generic[Item]):
    def __init__(self, build: Callable[[int], Item], indices: range) -> None:
        self._build, self._indices = build, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Item | CapsightError:
        try:
            return self._build(self._indices[index])
        except CapsightError as error:
            # Raised in a worker, it would reach the user wrapped in that worker's traceback.
            return error


def _leave_signals_to_the_parent(_: int) -> None:
    """The parent may want to finish its step. Workers end when it does."""
    ignore_interrupts()


def _unchanged(item: Item) -> Item:
    return item


def prefetch(
    build: Callable[[int], Item], indices: range, workers: int, device: torch.device
) -> Iterator[Item]:
    """`build` of each index, in order, made ahead of time by the workers."""
    loader = DataLoader(
        _Items(build, indices),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=min(workers, len(indices)),
        pin_memory=device.type == "cuda",
        worker_init_fn=_leave_signals_to_the_parent,
        # Its own generator: opening a loader must not shift the caller's random numbers.
        generator=torch.Generator(),
    )
    if loader.num_workers:
        # The first lock may start Python's resource tracker, which undoes `starting_workers`.
        multiprocessing.Lock()
    others = set(multiprocessing.active_children())
    # torch installs a handler that raises wherever the program happens to be, clean-ups included.
    with _when_a_child_ends(None), starting_workers():
        items = iter(loader)
    started = set(multiprocessing.active_children()) - others
    for _ in indices:
        with _watching(started):
            item = next(items)
        if isinstance(item, CapsightError):
            raise item
        yield item


@contextmanager
def _when_a_child_ends(act: Callable[[], None] | None) -> Iterator[None]:
    """Whichever handler is installed meanwhile, the earlier one comes back."""
    if not hasattr(signal, "SIGCHLD") or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.getsignal(signal.SIGCHLD) or signal.SIG_DFL

    def handle(*_: object) -> None:
        try:
            if act:
                act()
        except CapsightError:
            # The signal may have come just as the `finally` below began.
            signal.signal(signal.SIGCHLD, before)
            raise

    try:
        signal.signal(signal.SIGCHLD, handle)
        yield
    finally:
        signal.signal(signal.SIGCHLD, before)


@contextmanager
def _watching(workers: Collection[BaseProcess]) -> Iterator[None]:
    """Raises if a worker dies during a wait, which half a message would make endless."""
    if not workers:
        yield
        return

    def check() -> None:
        for worker in workers:
            if worker.exitcode:
                bus_error = -worker.exitcode == getattr(signal, "SIGBUS", None)
                raise SharedMemoryError if bus_error else WorkerLostError

    try:
        with _when_a_child_ends(check):
            check()
            yield
    except (OSError, EOFError, RuntimeError):
        # A dying worker's connections break a moment before it counts as dead.
        ended = wait([worker.sentinel for worker in workers], _SECONDS_TO_DIE)
        for worker in workers:
            if worker.sentinel in ended:
                worker.join()
        check()
        raise
