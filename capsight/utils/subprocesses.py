"""Running and stopping child processes."""

import contextlib
import os
import subprocess
import sysconfig
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from capsight.errors import CapsightError
from capsight.utils.outcomes import OUTCOME_FILE, KilledError, recorded_error
from capsight.utils.process import NO_TELEMETRY
from capsight.utils.secrets import without_secrets
from capsight.utils.terminal import Report

GIT_IDENTITY = ("-c", "user.name=capsight", "-c", "user.email=capsight@localhost")
"""Git's options for a commit that capsight makes."""
_SECONDS_TO_EXIT, _SIGKILL = 25, 9
_KILLED = (
    "It was killed. If memory ran out, lower train.micro_batch_size or runtime.workers; "
    "`capsight doctor` says how much a run needs."
)


def scripts_folder() -> str:
    """Where `capsight`, `dvc`, `prefect` and `mlflow` are installed."""
    return sysconfig.get_path("scripts")


def tool_environment() -> dict[str, str]:
    """The environment in which children find this installation, even if it is not activated."""
    path = os.pathsep.join([scripts_folder(), os.environ.get("PATH", os.defpath)])
    return {**os.environ, **NO_TELEMETRY, "PATH": path}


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


@dataclass(frozen=True)
class Command:
    """A capsight command in a child process. It fails with the child's typed error."""

    arguments: Sequence[str]
    folder: Path
    environment: Mapping[str, str] = field(default_factory=dict)
    has_result: bool = False
    """Whether the command's standard output is the result, and not a part of its log."""

    def run(self, report: Report) -> str:
        last_lines = deque[str](maxlen=4)
        with tempfile.TemporaryDirectory() as scratch, Path(scratch, "out").open("w+") as result:
            outcome = Path(scratch, "outcome.json")
            child = subprocess.Popen(
                self.arguments,
                cwd=self.folder,
                env={**tool_environment(), **self.environment, OUTCOME_FILE: str(outcome)},
                stdin=subprocess.DEVNULL,
                stdout=result if self.has_result else subprocess.PIPE,
                stderr=subprocess.PIPE if self.has_result else subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
            try:
                for line in filter(str.strip, child.stdout or child.stderr or ()):
                    last_lines.append(without_secrets(line.rstrip()))
                    report(last_lines[-1])
                status = child.wait()
            finally:
                stop_with_descendants(child)
            if not status:
                result.seek(0)
                return result.read()
            error = recorded_error(outcome)
        silent = KilledError() if status == -_SIGKILL else CapsightError("\n".join(last_lines))
        raise as_parent_sees(error or silent)


def as_parent_sees(error: BaseException) -> BaseException:
    if isinstance(error, KeyboardInterrupt):
        return CapsightError("The run was stopped. Run the same command again to resume.")
    return KilledError(_KILLED) if isinstance(error, KilledError) else error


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
