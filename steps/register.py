"""Adds the evaluation to the model's run, and registers the bundle as the candidate."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, RunTag
from mlflow.entities.model_registry import ModelVersion

from capsight.data.records import RECORDS
from capsight.data.shards import Shards
from capsight.errors import CapsightError, TransientError
from capsight.evaluation.context import TaskData
from capsight.evaluation.reference import reference_features
from capsight.evaluation.scoring import SAMPLES, START_SAMPLES, ImageScores
from capsight.evaluation.signature import SIGNATURE_FILE
from capsight.evaluation.verdict import Verdict
from capsight.inference.bundle import Bundle
from capsight.models.hardware import choose_hardware
from capsight.pipeline.contexts import spare_context, workspace_context
from capsight.pipeline.dvc.stage import StageRun
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.provenance import evaluation_data_tags, git_tags
from capsight.pipeline.run_state import all_states, retire_recorded
from capsight.pipeline.runs.folder import header_of
from capsight.release.versions import VersionScores, champion_of
from capsight.reporting.headlines import beside_start
from capsight.serving.version_folder import DIGEST_TAG
from capsight.tracking.datasets import dataset, log_datasets
from capsight.tracking.event_log import EventLog
from capsight.tracking.faults import uploading
from capsight.tracking.locking import registry_lock
from capsight.tracking.lookup import CANDIDATE
from capsight.tracking.monitoring import keep_reference
from capsight.tracking.ownership import Project, claim_name
from capsight.tracking.record import EVENT_LOG_TAG, TrainingRecord, as_text
from capsight.tracking.registry import (
    SIGNATURE_TAG,
    VERDICTS,
    move_candidate,
    register_version,
)
from capsight.tracking.runs import find_or_replay_run, log_scores, upload
from capsight.tracking.store import open_experiment
from capsight.tracking.sync import sync
from capsight.tracking.training_images import TrainingImages, keep_training_images
from capsight.utils.files import read_json, write_json
from capsight.utils.locks import locked
from capsight.utils.terminal import report
from capsight.utils.vectors import Vectors


def run(stage: StageRun) -> None:
    paths, config = stage.paths, stage.config
    paths.receipt.unlink(missing_ok=True)
    record, name = TrainingRecord.load(paths.training), config.registry.name
    scores = {task: read_json(paths.task_metrics(task)) for task in config.evaluate}
    metrics = {f"eval/{t}/{metric}": value for t in scores for metric, value in scores[t].items()}
    context = spare_context(paths, config, report)
    splits = {
        task: TaskData(settings, context).scored.split for task, settings in config.evaluate.items()
    }
    shown = {
        f"{task}, {key}, on the {splits[task]} split": value
        for task, task_config in config.evaluate.items()
        for key, value in beside_start(task_config.metrics, scores[task]).items()
    }
    files = {task: paths.evaluation / task / SIGNATURE_FILE for task in config.evaluate}
    signatures = {SIGNATURE_TAG + t: file.read_text() for t, file in files.items() if file.exists()}
    data_tags = evaluation_data_tags(paths, config.evaluate)
    settings = (
        as_text(config.model_dump(mode="json", include={"evaluate"})) | data_tags | signatures
    )
    trained_on, scored_on = _datasets(stage, record, data_tags | signatures, splits)
    is_trial = bool((header := header_of(paths)) and header.is_trial)
    retire_recorded(paths)
    _sync_waiting(paths, record.tags.get(EVENT_LOG_TAG), config.runtime.experiment)
    with open_experiment(paths.store, config.runtime.experiment) as (client, experiment_id):
        project = Project.of(config.registry.project, header.git if header else git_tags(paths))
        claim_name(client, name, project, is_shared=not paths.store.database)
        with registry_lock(client, name, record.run_id):
            run = find_or_replay_run(client, experiment_id, record)
            client.log_batch(run.info.run_id, tags=[RunTag(*item) for item in settings.items()])
            # Runs that share a dataset would each try to insert it.
            with registry_lock(client, name):
                log_datasets(client, run, trained_on, scored_on)
            folders = {f"eval/{task}": paths.evaluation / task for task in config.evaluate}
            for place, folder in (folders | {"lineage": paths.lineage}).items():
                if folder.exists():
                    upload(client, run.info.run_id, folder, place)
            _upload_data_report(client, run.info.run_id, paths.data_report)
        for checkpoint in sorted(paths.checkpoints.glob("*"), key=lambda path: int(path.name)):
            tags = record.tags | {"checkpoint": "true", "step": checkpoint.name}
            register_version(client, name, checkpoint, run, tags, {})
        tags = record.tags | {
            "step": record.tags.get("best_step", record.parameters["train.steps"])
        }
        tags |= {metric: f"{value:.6g}" for metric, value in metrics.items()} | signatures

        version = register_version(
            client,
            name,
            paths.model,
            run,
            tags,
            shown,
            lambda model_id: log_scores(client, run, model_id, scores, scored_on),
        )
        registered = client.get_model_version(name, version)
        keep_reference(
            client,
            registered.run_id or run.info.run_id,
            registered.tags[DIGEST_TAG],
            partial(_reference, stage),
        )
        versions = VersionScores(client, config.evaluate, context)
        keep_training_images(client, registered, _training_images(stage, versions))
        verdicts = _verdicts(
            paths, versions, registered, None if is_trial else champion_of(client, name)
        )
        with uploading("The verdicts"):
            client.log_dict(run.info.run_id, {"verdicts": verdicts}, VERDICTS)
        client.set_tag(run.info.run_id, "registered_as", f"models:/{name}/{version}")
        if not is_trial:
            # After a kill, the workspace must not go on naming the earlier candidate.
            WorkspacePaths(paths.home).receipt.unlink(missing_ok=True)
            move_candidate(client, name, version)
    receipt = {
        "model": f"models:/{name}/{version}" if is_trial else f"models:/{name}@{CANDIDATE}",
        "version": int(version),
        "run_id": run.info.run_id,
        "experiment_id": run.info.experiment_id,
        "store": str(paths.store),
        "verdicts": verdicts,
    }
    write_json(paths.receipt, receipt)
    report(
        f"Registered as {receipt['model']}"
        if is_trial
        else f"{receipt['model']} is version {version}"
    )


def _upload_data_report(client: MlflowClient, run_id: str, folder: Path) -> None:
    """Uploads the report without the user's columns, which are not for everyone on the server."""
    if folder.exists():
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copytree(folder, copy := Path(scratch, "data"), ignore=lambda *_: [RECORDS])
            upload(client, run_id, copy, "data")


def _training_images(stage: StageRun, versions: VersionScores) -> TrainingImages:
    """The model's training images, and those of the version that it started from."""
    images, start = TrainingImages.of(stage.paths.prepared), stage.config.start_from
    wanted = start and start.sha256.isalnum() and f"tag.{DIGEST_TAG} = '{start.sha256}'"
    for earlier in versions.client.search_model_versions(wanted)[:1] if wanted else ():
        images = images.with_those_of(versions.training_images(earlier) or images)
    return images


def _verdicts(
    paths: WorkspacePaths,
    versions: VersionScores,
    version: ModelVersion,
    champion: ModelVersion | None,
) -> list[Verdict]:
    found = []
    for name, task in versions.tasks.items():
        ours, start = (
            ImageScores.load(paths.evaluation / name / file) for file in (SAMPLES, START_SAMPLES)
        )
        found.append(versions.verdict(name, ours, start, version))
        # A task that fits a model of its own can take hours, so that is left to `promote`.
        if (
            champion
            and champion.version != version.version
            and (not task.is_fitted or versions.recorded(champion, name))
        ):
            found.append(versions.between(name, version, champion, "the champion"))
    return list(filter(None, found))


def _reference(stage: StageRun) -> Vectors:
    # A frozen backbone's are in the cache. No GPU is held for this stage.
    context = workspace_context(stage.paths, stage.config, report, choose_hardware("cpu"))
    return reference_features(Bundle.load(stage.paths.model), stage.paths.prepared, context)


def _datasets(
    stage: StageRun, record: TrainingRecord, tags: dict[str, str], splits: dict[str, str]
) -> tuple[Dataset, dict[str, Dataset]]:
    """What it was trained on, and by task what it was scored on."""
    paths, source = stage.paths, record.parameters["data.path"]
    counts = read_json(paths.prepare_metrics) if paths.prepare_metrics.exists() else None
    # Outside DVC there are no hashes of its.
    digest = (
        record.tags.get("data.prepared.md5")
        or Shards(paths.prepared, "train").content_digest()[:32]
    )
    scored_on = {}
    for name, task in stage.config.evaluate.items():
        place = source if Path(task.data) == WorkspacePaths.prepared else task.data
        scored_digest = tags.get(f"data.eval.{name}.md5") or tags.get(
            SIGNATURE_TAG + name, "unknown"
        )
        scored_on[name] = dataset(place, scored_digest, splits[name])
    return dataset(source, digest, profile=counts), scored_on


def _sync_waiting(paths: WorkspacePaths, needed: str | None, experiment: str) -> None:
    """What any ended run in this workspace could not send at the time. Only one must arrive."""
    with locked(paths.lock_file("states")):
        for state in all_states(paths):
            if state.is_held or not state.event_log.exists():
                continue
            if (event_log := EventLog(state.event_log)).is_waiting():
                is_needed = event_log.id == needed
                try:
                    sync(event_log, paths.store, experiment=experiment * is_needed)
                except CapsightError as error:
                    if is_needed or isinstance(error, TransientError):
                        raise
                    report(f"warning: {event_log.folder} was not sent to MLflow. {error}")
                    continue
            if state.is_retired:
                shutil.rmtree(state.folder, ignore_errors=True)
