"""Runs the work of a whole process, and turns its error into a message and an exit status."""

import io
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from capsight.errors import CapsightError
from capsight.utils.interrupts import interrupt_once
from capsight.utils.outcomes import OUTCOME_FILE, recording_outcome
from capsight.utils.process import claim_process, library_call, scoped_environment
from capsight.utils.secrets import without_secrets
from capsight.utils.terminal import DEBUG, is_debugging


def exit_status(
    work: Callable[[], object], is_whole_process: bool = True, debug: bool = False
) -> int:
    """Runs the work. Unless `is_whole_process`, the caller keeps its signals and allocator."""
    outcome = None
    if is_whole_process:
        claim_process()
        interrupt_once()
        outcome = os.environ.pop(OUTCOME_FILE, None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A caption must not end the command because the terminal lacks its script.
        sys.stdout.reconfigure(errors="backslashreplace")
    debug = debug or is_debugging()
    try:
        with (
            recording_outcome(Path(outcome) if outcome else None),
            library_call(),
            scoped_environment({DEBUG: "1"} if debug else {}),
        ):
            work()
    except CapsightError as error:
        trace = "".join(traceback.format_exception(error)) if debug else ""
        print(without_secrets(f"{trace}error: {error}"), file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python must not flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
