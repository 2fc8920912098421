"""Adds the evaluation to the model's run, and registers the bundle as the candidate."""

import shutil

from capsight.errors import CapsightError, TransientError
from capsight.evaluation.signature import SIGNATURE_FILE
from capsight.reporting.headlines import beside_start
from capsight.tracking.event_log import EventLog
from capsight.tracking.record import EVENT_LOG_TAG, TrainingRecord, as_text
from capsight.tracking.registry import CANDIDATE, SIGNATURE_TAG, register_version
from capsight.tracking.runs import find_or_replay_run, log_evaluation
from capsight.tracking.store import open_experiment
from capsight.tracking.sync import sync
from capsight.utils.files import read_json, write_json
from capsight.utils.terminal import report
from capsight.workspace.dvc.stage import Stage
from capsight.workspace.paths import WorkspacePaths
from capsight.workspace.provenance import evaluation_data_tags
from capsight.workspace.run_state import all_states, retire_recorded


def run(stage: Stage) -> None:
    paths, config = stage.paths, stage.config
    paths.receipt.unlink(missing_ok=True)
    record, name = TrainingRecord.load(paths.training), config.registry.name
    scores = {task: read_json(paths.task_metrics(task)) for task in config.evaluate}
    metrics = {f"eval/{t}/{metric}": value for t in scores for metric, value in scores[t].items()}
    shown = {
        f"{task}, {key}": value
        for task, own in config.evaluate.items()
        for key, value in beside_start(own.metrics, scores[task]).items()
    }
    files = {task: paths.evaluation / task / SIGNATURE_FILE for task in config.evaluate}
    signatures = {SIGNATURE_TAG + t: file.read_text() for t, file in files.items() if file.exists()}
    settings = as_text(config.model_dump(mode="json", include={"evaluate"}))
    settings |= evaluation_data_tags(paths, config.evaluate) | signatures

    retire_recorded(paths)
    _sync_waiting(paths, record.tags.get(EVENT_LOG_TAG))
    with open_experiment(paths.store, config.runtime.experiment) as (client, experiment_id):
        run = find_or_replay_run(client, experiment_id, record)
        log_evaluation(client, run, metrics, settings)
        folders = {f"eval/{task}": paths.evaluation / task for task in config.evaluate}
        for place, folder in (
            folders | {"data": paths.data_report, "lineage": paths.lineage}
        ).items():
            if folder.exists():
                client.log_artifacts(run.info.run_id, str(folder), place)
        for checkpoint in sorted(paths.checkpoints.glob("*"), key=lambda path: int(path.name)):
            tags = record.tags | {"step": checkpoint.name, "checkpoint": "true"}
            register_version(client, name, checkpoint, run, tags, {})
        tags = record.tags | {
            "step": record.tags.get("best_step", record.parameters["train.steps"])
        }
        tags |= {metric: f"{value:.6g}" for metric, value in metrics.items()} | signatures
        version = register_version(client, name, paths.model, run, tags, shown)
        client.set_tag(run.info.run_id, "registered_as", f"models:/{name}/{version}")
        client.set_registered_model_alias(name, CANDIDATE, version)

    receipt = {
        "model": f"models:/{name}@{CANDIDATE}",
        "version": int(version),
        "run_id": run.info.run_id,
        "experiment_id": run.info.experiment_id,
        "store": str(paths.store),
    }
    write_json(paths.receipt, receipt)
    report(f"{receipt['model']} is version {version}")


def _sync_waiting(paths: WorkspacePaths, needed: str | None) -> None:
    """What any run in this workspace could not send at the time. Only one of them must arrive."""
    for state in all_states(paths):
        if state.event_log.exists() and (event_log := EventLog(state.event_log)).is_waiting():
            try:
                sync(event_log, paths.store)
            except CapsightError as error:
                if event_log.id == needed or isinstance(error, TransientError):
                    raise
                report(f"warning: {event_log.folder} was not sent to MLflow. {error}")
                continue
        if state.is_retired:
            shutil.rmtree(state.folder, ignore_errors=True)
