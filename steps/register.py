"""Adds the evaluation to the model's run, and registers the bundle as the candidate."""

from pathlib import Path

from capsight.config.schema import Config
from capsight.evaluation.signature import SIGNATURE_FILE
from capsight.reporting.headlines import headlines
from capsight.tracking.record import EVENT_LOG_TAG, TrainingRecord, as_text
from capsight.tracking.registry import CANDIDATE, SIGNATURE_TAG, register_version
from capsight.tracking.runs import find_or_replay_run, log_evaluation
from capsight.tracking.store import open_experiment
from capsight.tracking.sync import deliver_waiting
from capsight.utils.files import read_json, write_json
from capsight.utils.terminal import report
from capsight.workspace import paths as layout
from capsight.workspace.environment import tracking_uri, without_credentials
from capsight.workspace.provenance import evaluation_data_tags
from capsight.workspace.run_state import retire_recorded


def run(config: Config) -> None:
    layout.RECEIPT.unlink(missing_ok=True)
    record, name = TrainingRecord.load(layout.TRAINING), config.registry.name
    scores = {task: read_json(layout.task_metrics(task)) for task in config.evaluate}
    metrics = {f"eval/{t}/{metric}": value for t in scores for metric, value in scores[t].items()}
    shown = {f"{t}, {key}": value for t in scores for key, value in headlines(scores[t]).items()}
    files = {task: layout.EVALUATION / task / SIGNATURE_FILE for task in config.evaluate}
    signatures = {SIGNATURE_TAG + t: file.read_text() for t, file in files.items() if file.exists()}
    settings = as_text(config.model_dump(mode="json", include={"evaluate"}))
    settings |= evaluation_data_tags(Path.cwd(), config) | signatures

    retire_recorded(layout.home(), Path.cwd())
    deliver_waiting(layout.home(), record.tags.get(EVENT_LOG_TAG))
    with open_experiment(config.runtime.experiment) as (client, experiment_id):
        run = find_or_replay_run(client, experiment_id, record)
        log_evaluation(client, run, metrics, settings)
        folders = {f"eval/{task}": layout.EVALUATION / task for task in config.evaluate}
        for place, folder in (
            folders | {"data": layout.DATA_REPORT, "lineage": layout.SOURCES}
        ).items():
            if folder.exists():
                client.log_artifacts(run.info.run_id, str(folder), place)
        for checkpoint in sorted(layout.CHECKPOINTS.glob("*"), key=lambda path: int(path.name)):
            tags = record.tags | {"step": checkpoint.name, "checkpoint": "true"}
            register_version(client, name, checkpoint, run, tags, {})
        tags = record.tags | {
            "step": record.tags.get("best_step", record.parameters["train.steps"])
        }
        tags |= {metric: f"{value:.6g}" for metric, value in metrics.items()} | signatures
        version = register_version(client, name, layout.MODEL, run, tags, shown)
        client.set_tag(run.info.run_id, "registered_as", f"models:/{name}/{version}")
        client.set_registered_model_alias(name, CANDIDATE, version)

    receipt = {
        "model": f"models:/{name}@{CANDIDATE}",
        "version": int(version),
        "run_id": run.info.run_id,
        "experiment_id": run.info.experiment_id,
        "store": without_credentials(tracking_uri(layout.home())),
    }
    write_json(layout.RECEIPT, receipt)
    report(f"{receipt['model']} is version {version}")
