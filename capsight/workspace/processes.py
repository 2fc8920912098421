"""Running and stopping child processes."""

import contextlib
import subprocess
from collections.abc import Mapping
from pathlib import Path

import psutil

from capsight.errors import CapsightError
from capsight.workspace.environment import tool_environment

_SECONDS_TO_EXIT = 25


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
        )
    except FileNotFoundError as error:
        raise CapsightError(f"{command[0]} was not found. Install it.") from error
    # Not in text mode, which would change a patch's line endings.
    output, errors = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    if done.returncode:
        said = "\n".join((output + errors).strip().splitlines()[-8:])
        raise CapsightError(f"`{' '.join(command)}` failed in {folder}:\n{said}")
    return output if whole else output.strip()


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
