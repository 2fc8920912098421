"""Bundles as registered model versions."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities import LoggedModel, LoggedModelOutput, Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.golden_outputs import golden_outputs
from capsight.serving.mlflow_model import save_as_model
from capsight.serving.version_folder import DIGEST_TAG, VERSION_FILE
from capsight.tracking.address import StoreAddress
from capsight.tracking.candidate import CANDIDATE
from capsight.tracking.card import HEADING, forcing_note, forcing_notes, model_card, with_notes
from capsight.tracking.faults import uploading
from capsight.tracking.locking import registry_lock
from capsight.tracking.store import as_default_store, open_store
from capsight.utils.files import folder_digest

CHAMPION = "champion"
GOLDEN_OUTPUTS_TAG, SIGNATURE_TAG = "recorded_outputs", "scored_on."
_ADDRESS = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))")
_LONGEST_DESCRIPTION = 5000
_VERSIONS_TAG = "mlflow.modelVersions"


def register_version(
    client: MlflowClient,
    name: str,
    folder: Path,
    run: Run,
    tags: Mapping[str, str],
    results: Mapping[str, str],
    log_scores: Callable[[str | None], None] = lambda _: None,
) -> str:
    """Give the bundle a version, unless these very bytes have one.

    A version is made last, and with its tags, so that a kill leaves none or a usable one.
    `log_scores` gets the logged model's id.
    """
    digest, bundle = folder_digest(folder), Bundle.load(folder)
    with registry_lock(client, name, digest[:16]) as check:
        found = client.search_model_versions(f"name = '{name}' and tag.{DIGEST_TAG} = '{digest}'")
        if found:
            version = client.get_model_version(
                name, min(found, key=lambda v: int(v.version)).version
            )
            if "checkpoint" in tags and _has_scores(version):
                return str(version.version)  # It has been a run's result.
            log_scores(logged_model_id(version))
            outputs = version.tags.get(GOLDEN_OUTPUTS_TAG) or json.dumps(golden_outputs(bundle))
            _retag(client, version, {GOLDEN_OUTPUTS_TAG: outputs, **tags})
        else:
            logged = _logged_model(client, name, folder, digest, run, int(tags["step"]))
            log_scores(logged.model_id)
            identity = {DIGEST_TAG: digest, GOLDEN_OUTPUTS_TAG: json.dumps(golden_outputs(bundle))}
            # MLflow gives up numbering a version after three collisions.
            with registry_lock(client, name), as_default_store(client):
                check()
                # A server, unlike a local store, insists on the model's id.
                version = client.create_model_version(
                    name,
                    logged.model_uri,
                    run.info.run_id,
                    identity | dict(tags),
                    model_id=logged.model_id,
                )
        if model_id := logged_model_id(version):
            with tempfile.TemporaryDirectory() as scratch, uploading("The version's address"):
                Path(scratch, VERSION_FILE).write_text(address_of(version))
                client.log_model_artifacts(model_id, scratch)
            # MLflow's Models page reads this tag, which only a server sets by itself.
            listed = json.dumps([{"name": name, "version": int(version.version)}])
            client.set_logged_model_tags(model_id, {_VERSIONS_TAG: listed})
        # Only ours is replaced: people write descriptions too.
        if not version.description or version.description.startswith(HEADING):
            card = model_card(address_of(version), bundle, run, results, tags["step"])
            card = with_notes(card, forcing_notes(version.description or ""))
            client.update_model_version(name, version.version, card[:_LONGEST_DESCRIPTION])
    return str(version.version)


def _logged_model(
    client: MlflowClient, name: str, folder: Path, digest: str, run: Run, step: int
) -> LoggedModel:
    """One that an earlier attempt has begun is finished."""
    experiment, run_id = run.info.experiment_id, run.info.run_id
    begun = client.search_logged_models([experiment], f"tags.{DIGEST_TAG} = '{digest}'")
    logged = next(
        (model for model in begun if (model.source_run_id, model.name) == (run_id, name)), None
    ) or client.create_logged_model(experiment, name, run_id, {DIGEST_TAG: digest}, run.data.params)
    with tempfile.TemporaryDirectory() as scratch:
        save_as_model(folder, digest, logged, files := Path(scratch, "model"))
        with uploading("The model"):
            client.log_model_artifacts(logged.model_id, str(files))
    outputs = client.get_run(run_id).outputs
    if not (
        outputs and any(output.model_id == logged.model_id for output in outputs.model_outputs)
    ):
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step)])
    return client.finalize_logged_model(logged.model_id, "READY")


def _retag(client: MlflowClient, version: ModelVersion, wanted: Mapping[str, str]) -> None:
    """Scores count only with their signature, so that goes first, and comes back last."""
    name, number, tags = version.name, version.version, dict(version.tags)
    ours = [key for key in tags if key.startswith(("eval/", SIGNATURE_TAG, "checkpoint"))]
    if any(tags[key] != wanted.get(key) for key in ours):
        for key in sorted(ours, key=lambda key: not key.startswith(SIGNATURE_TAG)):
            if key not in wanted or key.startswith(SIGNATURE_TAG):
                client.delete_model_version_tag(name, number, key)
                del tags[key]
    for key in sorted(wanted, key=lambda key: key.startswith(SIGNATURE_TAG)):
        if tags.get(key) != wanted[key]:
            client.set_model_version_tag(name, number, key, wanted[key])


def logged_model_id(version: ModelVersion) -> str | None:
    source = version.source or ""
    return source.removeprefix("models:/") if source.startswith("models:/m-") else None


def _has_scores(version: ModelVersion) -> bool:
    return any(key.startswith("eval/") for key in version.tags)


def whole_version(client: MlflowClient, address: str) -> ModelVersion:
    """The first release, when it was killed, could leave one without its tags."""
    version = find_version(client, address)
    is_cut_short = not (version.description or _has_scores(version) or "checkpoint" in version.tags)
    if DIGEST_TAG in version.tags and is_cut_short:
        raise CapsightError(
            f"The registration of {address_of(version)} was interrupted. In the workspace that "
            "trained it, and with the same settings, `dvc repro -f -s register` finishes it."
        )
    return version


def note_forced_promotion(
    client: MlflowClient, version: ModelVersion, reason: str, failed_gates: list[str]
) -> None:
    card = client.get_model_version(version.name, version.version).description or ""
    if (note := forcing_note(reason, failed_gates)) not in card:
        noted = with_notes(card, [note])
        # A description that somebody wrote is never cut for it.
        if card.startswith(HEADING) or len(noted) <= _LONGEST_DESCRIPTION:
            client.update_model_version(version.name, version.version, noted[:_LONGEST_DESCRIPTION])


def move_candidate(client: MlflowClient, name: str, version: str) -> None:
    with registry_lock(client, name):
        client.set_registered_model_alias(name, CANDIDATE, version)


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
