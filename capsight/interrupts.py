"""Requests to stop: heard once, and never in the middle of an update."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


def interrupt_once() -> None:
    """The first request to stop raises KeyboardInterrupt; later ones must not cut the clean-up."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        ignore_interrupts()
        raise KeyboardInterrupt

    for number in STOP_SIGNALS:
        # `nohup` ignores hang-ups, and means it.
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


def ignore_interrupts() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def uninterrupted() -> Iterator[list[int]]:
    """Signals that arrive meanwhile are listed, and the first is delivered afterwards."""
    arrived: list[int] = []
    heeded = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {
        number: signal.signal(number, lambda number, _: arrived.append(number))
        for number in heeded
        if callable(signal.getsignal(number))
    }
    try:
        yield arrived
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if arrived:
        signal.raise_signal(arrived[0])


def when_the_parent_ends(parent: int, act: Callable[[], object]) -> None:
    """Even if it is killed, and so can tell nobody."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        act()

    threading.Thread(target=watch, daemon=True).start()
