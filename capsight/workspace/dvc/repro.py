"""`dvc repro --single-item STAGE`, through DVC's Python API, whose errors have types."""

import os
import sys
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.lock import LockError
from dvc.repo import Repo

from capsight.errors import CapsightError, TransientError, causes
from capsight.utils.outcomes import OUTCOME_FILE, recorded_error, recording_outcome
from capsight.utils.terminal import is_debugging


def reproduce(stage: str, force: bool, outcome: Path) -> None:
    try:
        with Repo() as repo:
            repo.scm_context.quiet = True  # Its advice on `git add`.
            repo.reproduce(stage, single_item=True, force=force)
    except DvcException as error:
        if recorded_error(outcome):
            sys.exit(1)  # The stage has said why.
        chain = [own for own in causes(error) if isinstance(own, DvcException | OSError)]
        is_busy = any(isinstance(own, LockError) for own in chain)
        kind = TransientError if is_busy else CapsightError
        with recording_outcome(outcome):
            raise kind(": ".join(map(str, chain))) from error


if __name__ == "__main__":
    try:
        reproduce(sys.argv[1], "--force" in sys.argv[2:], Path(os.environ[OUTCOME_FILE]))
    except (CapsightError, KeyboardInterrupt):
        if is_debugging():
            raise
        sys.exit(1)
