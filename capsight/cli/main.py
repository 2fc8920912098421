"""Each command is the module of its name, imported only when called."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from capsight.cli.parser import build_parser
from capsight.errors import ERROR_PREFIX, CapsightError, explained_os_error
from capsight.utils.interrupts import interrupt_once
from capsight.workspace.environment import without_secrets


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if argv is None:  # A program that calls this keeps its own signals.
        interrupt_once()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A caption must not end the command because the terminal lacks its script.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with explained_os_error():
            importlib.import_module(f"capsight.cli.{arguments.command}").run(arguments)
    except CapsightError as error:
        print(f"{ERROR_PREFIX}{without_secrets(str(error))}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python must not flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
