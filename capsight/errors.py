"""Errors, by type. Nothing is decided from a message's words."""

import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class CapsightError(Exception):
    """An error that the user can fix. The message names the place, cause and remedy."""

    def within(self, place: str) -> "CapsightError":
        """The same kind of error, with that in front of its message."""
        kinds = (TransientError, ResourceError, Pruned, Paused, CapsightError)
        return next(kind for kind in kinds if isinstance(self, kind))(f"{place}: {self}")


class TransientError(CapsightError):
    """The same call may succeed later, as after an outage. Only these are retried."""


class ResourceError(CapsightError):
    """The machine lacks memory or disk space."""


class Paused(CapsightError):
    """The run reached its time limit. The same call resumes it."""


class Pruned(Paused):
    """A search stopped its trial, which is behind the others."""


class FileError(CapsightError):
    """A file cannot be used. A subclass says what to do about it."""

    remedy: str

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}. {self.remedy}"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and the chain of those that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def error_line(error: BaseException, place: int = 0) -> str:
    """One line of a library's error, to quote in a message. Its type, if it says nothing."""
    return (str(error).strip().splitlines() or [type(error).__name__])[place]


@contextmanager
def suppress_unless_transient() -> Iterator[None]:
    """Suppresses a `CapsightError`, but not an outage, which must never be taken for a no."""
    try:
        yield
    except CapsightError as error:
        if isinstance(error, TransientError):
            raise


@contextmanager
def explained_os_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, BrokenPipeError):
            raise
        place = f"{error.filename}: " if error.filename else ""
        remedy = "Check the path, its permissions and the free disk space."
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM)
        kind = ResourceError if is_full else CapsightError
        raise kind(f"{place}{os.strerror(error.errno)}. {remedy}") from error


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """Offers the nearest choice, or lists them all when they are few and none is near."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(wrong, known, n=1, cutoff=0.6 if len(known) < 30 else 0)
    if not known:
        return "Remove it."
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


def printable(text: str) -> str:
    """Text from a dataset must not add lines to a list, or steer a terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
