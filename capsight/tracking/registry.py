"""Bundles as registered model versions."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities import Run
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from capsight.errors import CapsightError
from capsight.files import folder_digest
from capsight.tracking.pyfunc import log_bundle
from capsight.tracking.store import explained_failures, store_root
from capsight.workspace import layout
from capsight.workspace.environment import tracking_uri

CANDIDATE = "candidate"
_DIGEST_TAG = "bundle_sha256"
_ADDRESS = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))")


def register_candidate(
    client: MlflowClient, name: str, bundle: Path, run: Run, tags: Mapping[str, str]
) -> str:
    """Give the bundle a version, unless these very bytes have one, and point the alias at it."""
    digest, run_id = folder_digest(bundle), run.info.run_id
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    if found := client.search_model_versions(f"name = '{name}' and tag.{_DIGEST_TAG} = '{digest}'"):
        version = str(found[0].version)
    else:
        source = log_bundle(bundle, run_id)
        # Logging a model reopens its run, whose duration should stay that of the training.
        client.set_terminated(run_id, end_time=run.info.end_time)
        created = client.create_model_version(name, source, run_id, tags={_DIGEST_TAG: digest})
        version = str(created.version)
    for key, value in tags.items():
        client.set_model_version_tag(name, version, key, value)
    client.set_tag(run_id, "registered_as", f"models:/{name}/{version}")
    client.set_registered_model_alias(name, CANDIDATE, version)
    return version


@contextmanager
def downloaded_bundle(address: str) -> Iterator[Path]:
    """The bundle alone: the code stored beside it is neither fetched nor run."""
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise CapsightError(f"{address}: expected models:/NAME@ALIAS or models:/NAME/VERSION.")
    uri = os.environ.get("MLFLOW_TRACKING_URI") or _existing_embedded_store(address)
    with explained_failures(uri), tempfile.TemporaryDirectory() as scratch:
        client = MlflowClient(uri)
        version = (
            client.get_model_version_by_alias(match["name"], match["alias"])
            if match["alias"]
            else client.get_model_version(match["name"], match["version"])
        )
        location = client.get_model_version_download_uri(version.name, version.version)

        def fetch(path: str) -> Path:
            return Path(
                download_artifacts(f"{location}/{path}", dst_path=scratch, tracking_uri=uri)
            )

        flavor = Model.load(fetch("MLmodel")).flavors.get("python_function", {})
        if _DIGEST_TAG not in version.tags or "data" not in flavor:
            raise CapsightError(f"{address} was not registered by capsight. Check the name.")
        bundle = fetch(flavor["data"])
        if folder_digest(bundle) != version.tags[_DIGEST_TAG]:
            raise CapsightError(
                f"{address}: the files at {location} are not those that were registered. "
                "Restore them, or delete the version and register it again."
            )
        yield bundle


def _existing_embedded_store(address: str) -> str:
    remedy = "Work in the workspace that trained it, or set MLFLOW_TRACKING_URI."
    try:
        root = store_root()
    except CapsightError as error:
        raise CapsightError(f"{address}: there is no registry here. {remedy}") from error
    if not (root / layout.MLFLOW_DATABASE).exists():
        raise CapsightError(f"{address}: nothing is registered in {root} yet. {remedy}")
    return tracking_uri(root)
