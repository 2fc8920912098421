"""Runs a command, and turns its error into a message and an exit status."""

import io
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from capsight.cli.parser import build_parser
from capsight.errors import CapsightError
from capsight.utils.interrupts import interrupt_once
from capsight.utils.outcomes import OUTCOME_FILE, recording_outcome
from capsight.utils.process import claim_process, import_quickly, library_call, scoped_environment
from capsight.utils.secrets import without_secrets
from capsight.utils.terminal import DEBUG, is_debugging

# Imported only when called.
_MODULES = {
    "data_commands": ("inspect", "download", "init"),
    "workspace_commands": ("run", "runs", "sweep", "doctor", "up"),
    "stage_command": ("stage",),
    "model_commands": ("caption", "embed", "search", "classify", "evaluate", "import", "export"),
    "prediction_commands": ("predict", "index", "monitor"),
    "release_commands": ("compare", "promote", "rollback", "lineage"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments, outcome = build_parser().parse_args(argv), None
    if argv is None:  # A program that calls this keeps its own signals and allocator.
        claim_process()
        interrupt_once()
        outcome = os.environ.pop(OUTCOME_FILE, None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A caption must not end the command because the terminal lacks its script.
        sys.stdout.reconfigure(errors="backslashreplace")
    name = next(name for name, commands in _MODULES.items() if arguments.command in commands)
    debug = {DEBUG: "1"} if "debug" in arguments or is_debugging() else {}
    try:
        with (
            recording_outcome(Path(outcome) if outcome else None),
            library_call(),
            scoped_environment(debug),
        ):
            getattr(import_quickly(f"capsight.cli.{name}"), f"run_{arguments.command}")(arguments)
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
