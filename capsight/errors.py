"""The one exception that users see."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

ERROR_PREFIX = "error: "
MAY_PASS = "This may pass."
"""In a message, it tells a flow that another try is worthwhile."""
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class CapsightError(Exception):
    """Something the user can put right. The message names the place, cause and remedy."""


class Paused(CapsightError):
    """The run stopped as it was told to, and can go on."""


@contextmanager
def explained_os_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, BrokenPipeError):
            raise
        place = f"{error.filename}: " if error.filename else ""
        remedy = "Check the path, its permissions and the free disk space."
        raise CapsightError(f"{place}{os.strerror(error.errno)}. {remedy}") from error


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """Offers the nearest choice, or lists them all when they are few and none is near."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(wrong, known, n=1, cutoff=0.6 if len(known) < 30 else 0)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


def printable(text: str) -> str:
    """Text from a dataset must not add lines to a list, or steer a terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
