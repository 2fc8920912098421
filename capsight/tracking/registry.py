"""Bundles as registered model versions."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities import LoggedModel, LoggedModelOutput, Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.golden_outputs import golden_outputs
from capsight.serving.mlflow_model import save_as_model
from capsight.serving.version_folder import DIGEST_TAG, VERSION_FILE
from capsight.tracking.card import HEADING, forcing_note, forcing_notes, model_card, with_notes
from capsight.tracking.faults import uploading
from capsight.tracking.locking import registry_lock
from capsight.tracking.lookup import CANDIDATE, StoredVersion, logged_model_id, parsed_address
from capsight.tracking.store import as_default_store
from capsight.tracking.version_files import (
    as_registered,
    bundle_in_place,
    bundle_path,
    copy_sharing,
    large_files,
    local_folder,
)
from capsight.utils.files import folder_digest, link_file

CHAMPION = "champion"
GOLDEN_OUTPUTS_TAG, SIGNATURE_TAG = "recorded_outputs", "scored_on."
_LONGEST_DESCRIPTION = 5000
_VERSIONS_TAG = "mlflow.modelVersions"
VERDICTS = "eval/verdicts.json"
"""A run's artifact."""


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
            log_scores(logged_model_id(version.source))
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
        if model_id := logged_model_id(version.source):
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
    """Logs the bundle as a model, or finishes the one that an earlier attempt began."""
    experiment, run_id = run.info.experiment_id, run.info.run_id
    begun = client.search_logged_models([experiment], f"tags.{DIGEST_TAG} = '{digest}'")
    logged = next(
        (model for model in begun if (model.source_run_id, model.name) == (run_id, name)), None
    ) or client.create_logged_model(experiment, name, run_id, {DIGEST_TAG: digest}, run.data.params)
    # In a store on this disk, frozen weights are linked to those of an earlier version.
    home = local_folder(logged.artifact_location)
    shared = large_files(folder) if home else []
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(
            folder,
            rest := Path(scratch, "bundle", folder.name),
            ignore=lambda at, names: [
                n for n in names if Path(at, n).relative_to(folder) in shared
            ],
            copy_function=link_file,
        )
        save_as_model(rest, digest, logged, files := Path(scratch, "model"))
        with uploading("The model"):
            client.log_model_artifacts(logged.model_id, str(files))
    if home:
        others = list(home.parent.parent.glob(f"*/{home.name}/data/*"))
        for file in shared:
            copy_sharing(folder, file, home / "data" / folder.name, others)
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


def find_version(client: MlflowClient, address: str) -> ModelVersion:
    match = parsed_address(address)
    try:
        if match["alias"]:
            return client.get_model_version_by_alias(match["name"], match["alias"])
        return client.get_model_version(match["name"], match["version"])
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        remedy = "Run `capsight promote`." if match["alias"] == CHAMPION else "Check the name."
        raise CapsightError(f"{address} is not in the registry. {remedy}") from error


def as_stored(client: MlflowClient, version: ModelVersion) -> StoredVersion:
    name, number, digest = version.name, version.version, version.tags.get(DIGEST_TAG, "")
    location = client.get_model_version_download_uri(name, number)
    return StoredVersion(name, int(number), digest, version.run_id, version.source or "", location)


@contextmanager
def fetched_bundle(client: MlflowClient, version: ModelVersion) -> Iterator[Path]:
    """The bundle alone: the code stored beside it is neither fetched nor run."""
    if folder := bundle_in_place(stored := as_stored(client, version)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:

        def fetch(path: str) -> Path:
            uri, place = client.tracking_uri, f"{stored.location}/{path}"
            return Path(download_artifacts(place, dst_path=scratch, tracking_uri=uri))

        yield as_registered(stored, fetch(bundle_path(stored, fetch("MLmodel"))))
