"""Which MLflow store is used, and what is said when it fails."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import OperationalError

from capsight.errors import MAY_PASS, CapsightError
from capsight.workspace import paths as layout
from capsight.workspace.environment import tracking_uri, without_credentials, without_secrets

_DOWN = ("Max retries exceeded", "failed with timeout", "OperationalError", "Connection aborted")
_OPENS_ON_TRAINING_RUNS = {"mlflow.experimentKind": "custom_model_development"}


@contextmanager
def explained_failures(uri: str) -> Iterator[None]:
    try:
        yield
    except (MlflowException, OperationalError) as error:
        message = without_secrets(getattr(error, "message", None) or str(error))
        is_down = isinstance(error, OperationalError) or any(sign in message for sign in _DOWN)
        raise CapsightError(
            f"MLflow at {without_credentials(uri)}: {message}\n"
            "Check the server and MLFLOW_TRACKING_URI; unset, the workspace's own store is used."
            f"{f' {MAY_PASS}' if is_down else ''}"
        ) from error


@contextmanager
def open_store() -> Iterator[MlflowClient]:
    """A client of a store that exists already."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or _existing_embedded_store()
    with explained_failures(uri):
        yield MlflowClient(uri)


def _existing_embedded_store() -> str:
    remedy = "Work in the workspace that trained the model, or set MLFLOW_TRACKING_URI."
    try:
        root = layout.home()
    except CapsightError as error:
        raise CapsightError(f"There is no registry here. {remedy}") from error
    if not (root / layout.MLFLOW_DATABASE).exists():
        raise CapsightError(f"In {root}, nothing is registered yet. {remedy}")
    return tracking_uri(root)


@contextmanager
def open_experiment(name: str) -> Iterator[tuple[MlflowClient, str]]:
    """A client and the experiment's id. Sets global state, so only stages and flows use it."""
    root = layout.home()
    uri = tracking_uri(root)
    # MLflow's own 7 take four minutes to tell of a server that is down.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    with explained_failures(uri):
        if uri == f"sqlite:///{root / layout.MLFLOW_DATABASE}":
            _create_whole(root / layout.MLFLOW_DATABASE, root / layout.STATE)
        mlflow.set_tracking_uri(uri)
        client = MlflowClient()
        if client.get_experiment_by_name(name) is None:
            is_server = uri.startswith(("http://", "https://"))
            files = None if is_server else (root / layout.MLFLOW_ARTIFACTS / name).as_uri()
            client.create_experiment(name, files, _OPENS_ON_TRAINING_RUNS)
        yield client, mlflow.set_experiment(name).experiment_id


def _create_whole(database: Path, scratch: Path) -> None:
    """Killed in the middle of its migrations, MLflow would leave a store that never opens."""
    if database.exists():
        return
    scratch.mkdir(exist_ok=True)
    with FileLock(scratch / "mlflow.lock"):
        if not database.exists():
            for left in scratch.glob("mlflow-*.db*"):
                left.unlink()
            draft = scratch / f"mlflow-{uuid.uuid4().hex}.db"
            MlflowClient(f"sqlite:///{draft}").search_experiments()
            draft.rename(database)
