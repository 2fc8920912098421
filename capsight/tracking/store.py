"""Clients of an MLflow store, and what is said when it fails. MLflow's global state is not used."""

import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow
import requests
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import OperationalError, SQLAlchemyError

from capsight.errors import CapsightError, TransientError, causes
from capsight.tracking.address import StoreAddress, sqlite_uri
from capsight.utils.secrets import without_secrets

_OPENS_ON_TRAINING_RUNS = {"mlflow.experimentKind": "custom_model_development"}
_OUTAGES = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.RetryError,
    requests.exceptions.ChunkedEncodingError,
    OperationalError,
)


@contextmanager
def open_store(store: StoreAddress) -> Iterator[MlflowClient]:
    """A client of a store that exists already."""
    if store.database and not store.database.exists():
        raise CapsightError(
            f"In {store.home}, nothing is registered yet. Run `capsight run`, work in the "
            "workspace that trained the model, or set MLFLOW_TRACKING_URI."
        )
    store.check()
    try:
        yield MlflowClient(store.uri, store.uri)
    except (MlflowException, SQLAlchemyError, requests.RequestException) as error:
        raise _explained(store, error) from error


def _explained(store: StoreAddress, error: Exception) -> CapsightError:
    is_transient = any(isinstance(cause, _OUTAGES) for cause in causes(error))
    is_transient |= getattr(error, "error_code", None) == "TEMPORARILY_UNAVAILABLE"
    for cause in causes(error):
        if isinstance(cause, sqlite3.Error):
            # SQLite calls even a syntax error operational.
            code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                return store.damaged(cause)
            is_transient = code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
    return (TransientError if is_transient else CapsightError)(
        f"MLflow at {store}: {without_secrets(getattr(error, 'message', None) or str(error))}\n"
        "Check the server and MLFLOW_TRACKING_URI; unset, the workspace's own store is used."
    )


@contextmanager
def open_experiment(store: StoreAddress, name: str) -> Iterator[tuple[MlflowClient, str]]:
    """A client and the experiment's id. Both the store and the experiment are made if need be."""
    create_embedded(store)
    with open_store(store) as client:
        if (experiment := client.get_experiment_by_name(name)) is None:
            files = None if store.is_server or not store.home else _files(store.home, name)
            yield client, client.create_experiment(name, files, _OPENS_ON_TRAINING_RUNS)
        elif experiment.lifecycle_stage != "active":
            raise CapsightError(
                f"MLflow's experiment {name} is deleted. Restore it, or change runtime.experiment."
            )
        else:
            yield client, experiment.experiment_id


def _files(home: Path, experiment: str = "") -> str:
    return (home / "mlruns" / experiment).as_uri()


def create_embedded(store: StoreAddress) -> None:
    """Killed in the middle of its migrations, MLflow would leave a store that never opens."""
    if (database := store.database) is None or database.exists():
        return
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    scratch = database.with_name(".capsight")
    scratch.mkdir(exist_ok=True)
    with FileLock(scratch / "mlflow.lock"):
        if not database.exists():
            for left in scratch.glob("mlflow-*.db*"):
                left.unlink()
            draft = scratch / f"mlflow-{uuid.uuid4().hex}.db"
            # A client would paste the current folder, unescaped, into an SQL statement.
            SqlAlchemyStore(sqlite_uri(draft), _files(database.parent)).engine.dispose()
            draft.rename(database)


@contextmanager
def as_default_store(client: MlflowClient) -> Iterator[None]:
    """For logging and registering a model, where MLflow consults its default store."""
    before = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    mlflow.set_tracking_uri(client.tracking_uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(before)  # type: ignore[arg-type]
