"""Requests to stop: heard once, and never in the middle of an update."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, ModuleType

from capsight.utils.process import is_our_process

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
_SECONDS_TO_ASK_AGAIN = 0.05


def interrupt_once() -> None:
    """The first request to stop raises KeyboardInterrupt; later ones must not cut the clean-up."""
    # `nohup` ignores hang-ups, and means it.
    heeded = [
        n for n in STOP_SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN
    ]
    report_unraisable = sys.unraisablehook

    def listen() -> None:
        for number in heeded:
            signal.signal(number, interrupt)

    def interrupt(number: int, frame: FrameType | None) -> None:
        callers = [caller for caller, _ in traceback.walk_stack(frame)]
        # Raised inside an import, it may be swallowed, or abort the process from torch's C++.
        is_importing = any(caller.f_globals.get("__package__") == "importlib" for caller in callers)
        if is_importing or any(caller.f_code is recover.__code__ for caller in callers):
            _ask_again()
            return
        ignore_interrupts()
        raise KeyboardInterrupt

    def recover(dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a finalizer, and nothing could stop us after that."""
        if dropped.exc_type is KeyboardInterrupt:
            listen()
            _ask_again()
        else:
            report_unraisable(dropped)

    sys.unraisablehook = recover
    listen()


def _ask_again() -> None:
    if threading.main_thread().is_alive():  # If not, the program is cleaning up at its exit.
        timer = threading.Timer(_SECONDS_TO_ASK_AGAIN, os.kill, (os.getpid(), signal.SIGINT))
        timer.daemon = True
        timer.start()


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


@contextmanager
def starting_workers() -> Iterator[None]:
    """Starts workers with Ctrl-C blocked, since it would cut their imports short.

    A request to stop this process waits, or it could leave a lock held that a fork has taken.
    """
    with uninterrupted(), ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        if not is_our_process():
            # A spawned worker would first run the caller's script again.
            stack.callback(sys.modules.update, __main__=sys.modules["__main__"])
            sys.modules["__main__"] = ModuleType("__main__")
        yield


def as_soon_as(has_happened: Callable[[], bool], act: Callable[[], object]) -> None:
    """Polls in the background, since a process that is killed can tell nobody."""

    def watch() -> None:
        while not has_happened():
            time.sleep(0.2)
        act()

    threading.Thread(target=watch, daemon=True).start()


def end_with_parent(parent: int, end: Callable[[], object] = lambda: os._exit(1)) -> None:
    """Calls `end` as soon as `parent`, which started this process, has ended or been killed."""
    as_soon_as(lambda: os.getppid() != parent, end)
