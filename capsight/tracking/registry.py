"""Bundles as registered model versions."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.golden_outputs import golden_outputs
from capsight.tracking.address import StoreAddress
from capsight.tracking.card import HEADING, model_card
from capsight.tracking.model_uri import DIGEST_TAG
from capsight.tracking.pyfunc import log_bundle
from capsight.tracking.store import as_default_store, open_store
from capsight.utils.files import folder_digest

CANDIDATE, CHAMPION = "candidate", "champion"
GOLDEN_OUTPUTS_TAG, SIGNATURE_TAG = "recorded_outputs", "scored_on."
_ADDRESS = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))")
_LONGEST_DESCRIPTION = 5000


def register_version(
    client: MlflowClient,
    name: str,
    folder: Path,
    run: Run,
    tags: Mapping[str, str],
    results: Mapping[str, str],
) -> str:
    """Give the bundle a version, unless these very bytes have one."""
    digest, run_id = folder_digest(folder), run.info.run_id
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    if found := client.search_model_versions(f"name = '{name}' and tag.{DIGEST_TAG} = '{digest}'"):
        version = client.get_model_version(name, found[0].version)
        if "checkpoint" in tags and "checkpoint" not in version.tags:
            return str(version.version)  # It has been a run's result, with scores of its own.
    else:
        # Made here, or MLflow would put it in the caller's active experiment.
        own = client.create_logged_model(
            run.info.experiment_id, "model", run_id, params=run.data.params
        )
        with as_default_store(client):
            logged = log_bundle(folder, digest, run_id, own.model_id)
            # A server, unlike a local store, insists on the model's id.
            version = client.create_model_version(
                name, logged.model_uri, run_id, {DIGEST_TAG: digest}, model_id=logged.model_id
            )
    bundle, number = Bundle.load(folder), str(version.version)
    wanted = {
        GOLDEN_OUTPUTS_TAG: version.tags.get(GOLDEN_OUTPUTS_TAG)
        or json.dumps(golden_outputs(bundle)),
        **tags,
    }
    # An earlier evaluation's scores must not pass for this one's.
    for key in version.tags.keys() - wanted.keys():
        if key.startswith(("eval/", SIGNATURE_TAG, "checkpoint")):
            client.delete_model_version_tag(name, number, key)
    for key, value in wanted.items():
        if version.tags.get(key) != value:
            client.set_model_version_tag(name, number, key, value)
    # Only ours is replaced: people write descriptions too.
    if not version.description or version.description.startswith(HEADING):
        card = model_card(address_of(version), bundle, run, results, tags["step"])
        client.update_model_version(name, number, card[:_LONGEST_DESCRIPTION])
    return number


def address_of(version: ModelVersion) -> str:
    return f"models:/{version.name}/{version.version}"


def _parsed(address: str) -> re.Match[str]:
    if not (match := _ADDRESS.fullmatch(address)):
        raise CapsightError(f"{address}: expected models:/NAME@ALIAS or models:/NAME/VERSION.")
    return match


def find_version(client: MlflowClient, address: str) -> ModelVersion:
    match = _parsed(address)
    try:
        if match["alias"]:
            return client.get_model_version_by_alias(match["name"], match["alias"])
        return client.get_model_version(match["name"], match["version"])
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        remedy = "Run `capsight promote`." if match["alias"] == CHAMPION else "Check the name."
        raise CapsightError(f"{address} is not in the registry. {remedy}") from error


@contextmanager
def fetched_bundle(client: MlflowClient, version: ModelVersion) -> Iterator[Path]:
    """The bundle alone: the code stored beside it is neither fetched nor run."""
    location = client.get_model_version_download_uri(version.name, version.version)
    with tempfile.TemporaryDirectory() as scratch:

        def fetch(path: str) -> Path:
            uri = client.tracking_uri
            return Path(
                download_artifacts(f"{location}/{path}", dst_path=scratch, tracking_uri=uri)
            )

        flavor = Model.load(fetch("MLmodel")).flavors.get("python_function", {})
        if DIGEST_TAG not in version.tags or "data" not in flavor:
            raise CapsightError(
                f"{address_of(version)} was not registered by capsight. Check the name."
            )
        bundle = fetch(flavor["data"])
        if folder_digest(bundle) != version.tags[DIGEST_TAG]:
            raise CapsightError(
                f"{address_of(version)}: the files at {location} are not those that were "
                "registered. Restore them, or delete the version and register it again."
            )
        yield bundle


@contextmanager
def downloaded_bundle(address: str, store: StoreAddress) -> Iterator[Path]:
    _parsed(address)  # Its fault is worth telling even where there is no store.
    with (
        open_store(store) as client,
        fetched_bundle(client, find_version(client, address)) as folder,
    ):
        yield folder
