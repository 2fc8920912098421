"""Clients of an MLflow store. MLflow's global state is not used."""

import hashlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import mlflow
import requests
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList
from sqlalchemy.exc import SQLAlchemyError

from capsight.errors import CapsightError
from capsight.tracking.address import StoreAddress, sqlite_uri
from capsight.tracking.cloning import copy_from_origin
from capsight.tracking.faults import explained
from capsight.utils.locks import locked

_OPENS_ON_TRAINING_RUNS = {"mlflow.experimentKind": "custom_model_development"}
Found = TypeVar("Found")


@contextmanager
def open_store(store: StoreAddress) -> Iterator[MlflowClient]:
    """A client of a store that exists already."""
    copy_from_origin(store)
    if store.database and not store.database.exists():
        raise CapsightError(
            f"In {store.home}, nothing is registered yet. Run `capsight run`, work in the "
            "workspace that trained the model, or set MLFLOW_TRACKING_URI."
        )
    store.check()
    try:
        yield _client(store)
    except (MlflowException, SQLAlchemyError, requests.RequestException) as error:
        raise explained(store, error) from error


def _client(store: StoreAddress) -> MlflowClient:
    if store.is_server or store.database:
        return MlflowClient(store.uri, store.uri)
    # The first client of a database makes its tables, and two would stumble over each other.
    name = hashlib.sha256(f"{store} {Path.home()}".encode()).hexdigest()[:16]
    with locked(Path(tempfile.gettempdir(), f"capsight-store-{name}")):
        return MlflowClient(store.uri, store.uri)


def every(search: Callable[..., PagedList[Found]], *arguments: Any) -> Iterator[Found]:
    """Iterates through all of a search's pages."""
    token = None
    while True:
        yield from (page := search(*arguments, page_token=token))
        if not (token := page.token):
            return


@contextmanager
def unless_it_exists() -> Iterator[None]:
    """Another process may have made it first."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


@contextmanager
def open_experiment(store: StoreAddress, name: str) -> Iterator[tuple[MlflowClient, str]]:
    """A client and the experiment's id. Both the store and the experiment are made if need be."""
    create_embedded(store)
    with open_store(store) as client:
        if client.get_experiment_by_name(name) is None:
            files = None if store.is_server or not store.home else _files(store.home, name)
            with unless_it_exists():
                client.create_experiment(name, files, _OPENS_ON_TRAINING_RUNS)
        experiment = client.get_experiment_by_name(name)
        if experiment is None or experiment.lifecycle_stage != "active":
            raise CapsightError(
                f"MLflow's experiment {name} is deleted. Restore it, or change runtime.experiment."
            )
        yield client, experiment.experiment_id


def _files(home: Path, experiment: str = "") -> str:
    return (home / "mlruns" / experiment).as_uri()


def create_embedded(store: StoreAddress) -> None:
    """Creates the store under a draft name: one killed during its migrations never opens."""
    copy_from_origin(store)
    if (database := store.database) is None or database.exists():
        return
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    scratch = database.with_name(".capsight")
    with locked(scratch / "mlflow.lock"):
        if not database.exists():
            for left in scratch.glob("mlflow-*.db*"):
                left.unlink()
            draft = scratch / f"mlflow-{uuid.uuid4().hex}.db"
            # A client would paste the current folder, unescaped, into an SQL statement.
            SqlAlchemyStore(sqlite_uri(draft), _files(database.parent)).engine.dispose()
            draft.rename(database)


@contextmanager
def as_default_store(client: MlflowClient) -> Iterator[None]:
    """Sets MLflow's default store, which it consults to log and register a model."""
    named = os.environ.get("MLFLOW_TRACKING_URI")
    before = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    mlflow.set_tracking_uri(client.tracking_uri)
    try:
        yield
    finally:
        # That call also sets the variable, and would outlast the caller's later changes to it.
        mlflow.set_tracking_uri(None if before == named else before)  # type: ignore[arg-type]
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ.update({"MLFLOW_TRACKING_URI": named} if named else {})
