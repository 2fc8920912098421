"""Carries out a submitted run, through its driver process."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from capsight.errors import CapsightError
from capsight.pipeline.paths import RUN_FOLDER
from capsight.pipeline.runs.folder import RunFolder
from capsight.pipeline.runs.shares import core_share
from capsight.pipeline.runs.submission import Submission
from capsight.utils.locks import waiting_for
from capsight.utils.outcomes import OUTCOME_FILE, KilledError, recorded_error
from capsight.utils.secrets import without_secrets
from capsight.utils.subprocesses import (
    Command,
    as_parent_sees,
    stop_with_descendants,
    tool_environment,
)
from capsight.utils.terminal import Report

END_OF_REPLY = "\0reply "
_SECONDS_TO_CLEAN_UP = 5


class Execution:
    def __init__(self, submission: Submission, jobs: int, scratch: Path) -> None:
        self.run, self.config = submission.run, submission.config
        self._outcome = scratch / "request.json"
        self._environment = core_share(self.config.runtime, jobs) | {
            RUN_FOLDER: str(self.run.folder),
            OUTCOME_FILE: str(scratch / "stage.json"),
            # Or `ps` would show a forked stage's title in place of its environment.
            "SPT_NOENV": "1",
        }
        self._driver: subprocess.Popen[str] | None = None
        self._unanswered, self._is_stopped = 0, False

    def send(self, request: str, *arguments: Any) -> None:
        """Sends a request without waiting for the reply, and restarts a dead driver."""
        if self._is_stopped:
            raise as_parent_sees(KeyboardInterrupt())
        if self._driver is None or self._driver.poll() is not None:
            self._driver, self._unanswered = self._start(), 0
        assert self._driver.stdin
        with suppress(BrokenPipeError):  # Its silence will say so.
            print(json.dumps([request, *arguments]), file=self._driver.stdin, flush=True)
        self._unanswered += 1

    def ask(self, report: Report, request: str, *arguments: Any) -> Any:
        self.send(request, *arguments)
        assert self._driver
        for line in self._driver.stdout or ():
            said, is_end, reply = line.partition(END_OF_REPLY)
            if said.strip():
                report(without_secrets(said.rstrip()))
            self._unanswered -= bool(is_end)
            if is_end and not self._unanswered:
                if error := recorded_error(self._outcome):
                    raise as_parent_sees(error)
                return json.loads(reply)
        self._driver.wait()
        raise as_parent_sees(KeyboardInterrupt() if self._is_stopped else KilledError())

    def stop(self) -> None:
        """Stops the run, from any thread. A stage that is training saves a checkpoint first."""
        self._is_stopped = True
        if (driver := self._driver) and driver.stdin:
            with suppress(OSError):
                driver.stdin.close()
            if not self._unanswered:
                with suppress(subprocess.TimeoutExpired):
                    driver.wait(_SECONDS_TO_CLEAN_UP)
            stop_with_descendants(driver)

    def _start(self) -> "subprocess.Popen[str]":
        return subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.driver", str(self._outcome)],
            cwd=self.run.paths.root,
            env=tool_environment() | self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )


@contextmanager
def executing(submission: Submission, report: Report, jobs: int = 1) -> Iterator[Execution]:
    """Carries out a submission, as one of `jobs` runs that share the machine."""
    run = submission.run
    with (
        waiting_for(run.lock, report, f"{run.name}, which is this very run, to end"),
        tempfile.TemporaryDirectory() as scratch,
    ):
        submission.write()
        execution = Execution(submission, jobs, Path(scratch))
        try:
            yield execution
        except CapsightError as error:
            with suppress(OSError):
                run.note(error=str(error))
            raise
        finally:
            execution.stop()


def apply_outputs(run: RunFolder, report: Report) -> None:
    """The outputs of a finished run become the workspace's. The caller holds `outputs_locked`."""
    command = [sys.executable, "-P", "-m", f"{__package__}.placing", str(run.folder)]
    Command(command, run.paths.root).run(report)
