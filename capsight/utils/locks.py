"""File locks, which the system frees when their holder dies."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock, Timeout

from capsight.errors import CapsightError
from capsight.utils.terminal import Report


class LockHeldError(CapsightError):
    """Another process kept a lock for longer than the caller would wait."""


@contextmanager
def locked(path: Path, seconds: float = -1, busy: str = "") -> Iterator[None]:
    """Holds a lock. After waiting `seconds`, it raises `LockHeldError` with the message `busy`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path).acquire(timeout=seconds)
    except Timeout as error:
        raise LockHeldError(busy) from error
    with lock:
        yield


@contextmanager
def waiting_for(path: Path, report: Report, what: str) -> Iterator[None]:
    """Holds a lock, and reports what it waits for if the lock is taken."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(path, 0.5))
        except LockHeldError:
            report(f"Waiting for {what}.")
            stack.enter_context(locked(path))
        yield


def is_held(path: Path) -> bool:
    try:
        with locked(path, 0) if path.exists() else nullcontext():
            return False
    except LockHeldError:
        return True
