"""Progress goes to standard error, which leaves standard output to the result."""

import os
import sys
from collections.abc import Callable

DEBUG = "CAPSIGHT_DEBUG"
Report = Callable[[str], None]


def report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    report(f"warning: {message}")


def is_debugging() -> bool:
    """`--debug` sets it, so that it reaches the stages too."""
    return bool(os.environ.get(DEBUG))


def as_clock(seconds: float) -> str:
    whole = round(seconds)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"


def as_size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
