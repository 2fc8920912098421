"""The command line."""

import sys


def report(message: str) -> None:
    """Progress goes to standard error, which leaves standard output to the result."""
    print(message, file=sys.stderr, flush=True)
