"""Runs a command as a task. In a subprocess: forking loader workers inside a task can deadlock."""

import re
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prefect import State, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed

from capsight.errors import ERROR_PREFIX, MAY_PASS, CapsightError
from capsight.workspace.dvc.locks import RWLOCK, clear_stale_lock
from capsight.workspace.environment import tool_environment, without_secrets
from capsight.workspace.processes import stop_with_descendants

_DVC_ADVICE = (
    "To track the changes",
    "git add ",
    "To enable auto staging",
    "dvc config",
    "Use `dvc",
)
_PASSING_FAULTS = (MAY_PASS, "Unable to acquire lock", "is busy, it is being blocked by")
_SIGKILL = 9
# The second is how a shell tells of it.
_STAGE_KILLED = re.compile(r"^ERROR: failed to reproduce .* exited with (-9|137)$")
_KILLED = (
    f"It was killed. {MAY_PASS} If memory ran out, lower train.micro_batch_size or "
    "runtime.workers; `capsight doctor` says how much a run needs."
)
_FIRST_WAIT_SECONDS, _WAIT_GROWTH = 5, 4


def run_command(
    name: str,
    root: Path,
    arguments: Sequence[str],
    retries: int,
    *,
    after: Sequence[Any] = (),
    environment: Mapping[str, str] | None = None,
    has_result: bool = False,
) -> State[Any]:
    """Each try is a task. A wrong setting or a diverged loss is not tried again.

    Prefect's own retries need an exception, for which it would log a traceback of this module.
    """
    named, tries = _command.with_options(name=name, task_run_name=name), 0
    while True:
        state = named(
            root, arguments, environment or {}, has_result, wait_for=[*after], return_state=True
        )
        if state.is_completed():
            return state
        if tries == retries or not any(fault in (state.message or "") for fault in _PASSING_FAULTS):
            raise CapsightError(state.message)
        seconds, tries = _FIRST_WAIT_SECONDS * _WAIT_GROWTH**tries, tries + 1
        get_run_logger().warning(
            "%s met a fault that may pass. Retry %d in %d s.", name, tries, seconds
        )
        time.sleep(seconds)


@task(cache_policy=NO_CACHE, persist_result=False)
def _command(
    root: Path, arguments: Sequence[str], environment: Mapping[str, str], has_result: bool
) -> State[Any]:
    """Its output is the task's log, but with `has_result` its standard output is the result."""
    logger, last_lines = get_run_logger(), deque[str](maxlen=200)
    if clear_stale_lock(root):
        logger.warning("Removed %s, which a crash had left.", RWLOCK)
    with tempfile.TemporaryFile("w+", encoding="utf-8") as result:
        child = subprocess.Popen(
            arguments,
            cwd=root,
            env=tool_environment() | dict(environment),
            stdin=subprocess.DEVNULL,
            stdout=result if has_result else subprocess.PIPE,
            stderr=subprocess.PIPE if has_result else subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        try:
            for line in child.stdout or child.stderr or ():
                if line.strip() and not line.strip().startswith(_DVC_ADVICE):
                    last_lines.append(without_secrets(line.rstrip()))
                    logger.info("%s", last_lines[-1])
            failed = child.wait()
        finally:
            stop_with_descendants(child)
        result.seek(0)
        output = result.read()
    # A refused promotion exits 1, and has a result all the same.
    if failed and not output:
        was_killed = failed == -_SIGKILL or any(map(_STAGE_KILLED.search, last_lines))
        return Failed(message=_KILLED if was_killed else _cause(list(last_lines)))
    return Completed(data=output)


def _cause(lines: list[str]) -> str:
    """The command's own message if it gave one, else how its output ended."""
    for index, line in enumerate(lines):
        if line.startswith(ERROR_PREFIX):
            own = [text for text in lines[index:] if not text.startswith("ERROR: failed to")]
            return "\n".join(own).removeprefix(ERROR_PREFIX)
    return "\n".join(lines[-4:])
