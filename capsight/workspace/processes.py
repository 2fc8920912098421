"""Running and stopping child processes."""

import contextlib
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType

import psutil

from capsight.errors import CapsightError
from capsight.workspace.environment import tool_environment

_SECONDS_TO_EXIT = 25
_STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


def interrupt_once() -> None:
    """The first request to stop raises KeyboardInterrupt; later ones must not cut the clean-up."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        for other in _STOP_SIGNALS:
            signal.signal(other, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        # `nohup` ignores hang-ups, and means it.
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Requests to stop are noted instead of raised, so that the work can end at a good place."""
    asked: list[int] = []
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda n, _: asked.append(n)) for number in heeded}
    try:
        yield lambda: bool(asked)
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if asked else handler)


def run_tool(
    *command: str, folder: Path, environment: Mapping[str, str] | None = None, whole: bool = False
) -> str:
    """The command's output, trimmed unless `whole`, or an error that quotes it."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=tool_environment() | dict(environment or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except FileNotFoundError as error:
        raise CapsightError(f"{command[0]} was not found. Install it.") from error
    if done.returncode:
        said = "\n".join((done.stdout + done.stderr).strip().splitlines()[-8:])
        raise CapsightError(f"`{' '.join(command)}` failed in {folder}:\n{said}")
    return done.stdout if whole else done.stdout.strip()


def stop_with_descendants(*children: subprocess.Popen[bytes] | subprocess.Popen[str]) -> None:
    """Ask these children of ours, and all that they started, to end; then insist."""
    family: list[psutil.Process] = []
    for child in children:
        if child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(child.pid)
                family += [process, *process.children(recursive=True)]
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                end(process)
        _, family = psutil.wait_procs(family, timeout=_SECONDS_TO_EXIT)
