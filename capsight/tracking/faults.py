"""What is said when an MLflow store fails, and whether trying again may help."""

import sqlite3
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import requests
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import OperationalError

from capsight.errors import CapsightError, TransientError, causes
from capsight.tracking.address import StoreAddress
from capsight.utils.secrets import without_secrets

_OUTAGES = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.RetryError,
    requests.exceptions.ChunkedEncodingError,
    OperationalError,
)
_TRANSIENT_STATUSES = (408, 429, 502, 503, 504)
_NOT_ALLOWED = "Check your credentials, and that they may write there."
_REMEDIES = {
    401: _NOT_ALLOWED,
    403: _NOT_ALLOWED,
    413: "A proxy in front of the server limits a request's size. Raise that limit.",
}
_USUAL_REMEDY = (
    "Check the server and MLFLOW_TRACKING_URI; unset, the workspace's own store is used."
)
_LONGEST_CAUSE = 1000


def _behind(error: BaseException) -> Iterator[object]:
    """An error's causes, with the responses and the threads' errors that they were raised about.

    MLflow's exceptions keep neither: a 502 becomes an internal error. The frames still have them.
    """
    for cause in causes(error):
        yield from (cause, getattr(cause, "response", None))
        for frame, _ in list(traceback.walk_tb(cause.__traceback__))[-1:]:
            for value in frame.f_locals.values() if isinstance(cause, MlflowException) else ():
                yield value
                for inner in value.values() if isinstance(value, dict) else ():
                    if isinstance(inner, BaseException) and inner is not error:
                        yield from _behind(inner)


def _status(error: BaseException) -> int | None:
    return next(
        (cause.status_code for cause in _behind(error) if isinstance(cause, requests.Response)),
        None,
    )


def is_outage(error: BaseException) -> bool:
    for cause in causes(error):
        if isinstance(cause, sqlite3.Error):
            # SQLite calls even a syntax error operational.
            return _sqlite_code(cause) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
    return (
        any(isinstance(cause, (*_OUTAGES, TransientError)) for cause in _behind(error))
        or getattr(error, "error_code", None) == "TEMPORARILY_UNAVAILABLE"
        or _status(error) in _TRANSIENT_STATUSES
    )


def _sqlite_code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def explained(store: StoreAddress, error: Exception) -> CapsightError:
    for cause in causes(error):
        if _sqlite_code(cause) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return store.damaged(cause)
    said = without_secrets(getattr(error, "message", None) or str(error))[:_LONGEST_CAUSE]
    return (TransientError if is_outage(error) else CapsightError)(
        f"MLflow at {store}: {said}\n{_REMEDIES.get(_status(error) or 0, _USUAL_REMEDY)}"
    )


@contextmanager
def uploading(what: str) -> Iterator[None]:
    """Makes an MLflow error of whatever an artifact store's library raises."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise MlflowException(f"{what} could not be uploaded. {error}") from error
