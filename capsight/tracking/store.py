"""Which MLflow store is used, and what is said when it fails."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from capsight.errors import CapsightError
from capsight.workspace import layout
from capsight.workspace.environment import tracking_uri, without_credentials

_OPENS_ON_TRAINING_RUNS = {"mlflow.experimentKind": "custom_model_development"}


def store_root() -> Path:
    """The user's workspace, even from the temporary copy that `dvc exp run --temp` works in."""
    dvc_root = os.environ.get("DVC_ROOT")
    return layout.find_workspace(Path(dvc_root) if dvc_root else None)


@contextmanager
def explained_failures(uri: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        shown = without_credentials(uri)
        raise CapsightError(
            f"MLflow at {shown}: {error.message.replace(uri, shown)}\n"
            "Check the server and MLFLOW_TRACKING_URI; unset, the workspace's own store is used."
        ) from error


@contextmanager
def open_experiment(name: str) -> Iterator[tuple[MlflowClient, str]]:
    """A client and the experiment's id. Sets MLflow's global state, so it is for stages only."""
    root = store_root()
    uri = tracking_uri(root)
    with explained_failures(uri):
        mlflow.set_tracking_uri(uri)
        client = MlflowClient()
        if client.get_experiment_by_name(name) is None:
            is_server = uri.startswith(("http://", "https://"))
            files = None if is_server else (root / layout.MLFLOW_ARTIFACTS / name).as_uri()
            client.create_experiment(name, files, _OPENS_ON_TRAINING_RUNS)
        yield client, mlflow.set_experiment(name).experiment_id
