"""Adds the evaluation to the model's run, and registers the bundle as the candidate."""

from pathlib import Path

from capsight.config.schema import Config
from capsight.files import read_json, write_json
from capsight.steps import report
from capsight.tracking.provenance import evaluation_data_tags
from capsight.tracking.record import TrainingRecord
from capsight.tracking.registry import CANDIDATE, register_candidate
from capsight.tracking.runs import as_text, find_or_replay_run, log_evaluation
from capsight.tracking.store import open_experiment, store_root
from capsight.workspace import layout
from capsight.workspace.environment import tracking_uri, without_credentials


def run(config: Config) -> None:
    layout.RECEIPT.unlink(missing_ok=True)
    record, name = TrainingRecord.load(layout.TRAINING), config.registry.name
    metrics = {
        f"eval/{task}/{metric}": value
        for task in config.evaluate
        for metric, value in read_json(layout.task_metrics(task)).items()
    }
    settings = as_text(config.model_dump(mode="json", include={"evaluate"}))
    settings |= evaluation_data_tags(Path.cwd(), config)

    with open_experiment(config.runtime.experiment) as (client, experiment_id):
        run = find_or_replay_run(client, experiment_id, record)
        log_evaluation(client, run, metrics, settings)
        for task in config.evaluate:
            client.log_artifacts(run.info.run_id, str(layout.EVALUATION / task), f"eval/{task}")
        if layout.DATA_REPORT.exists():
            client.log_artifacts(run.info.run_id, str(layout.DATA_REPORT), "data")
        tags = record.tags | {metric: f"{value:.6g}" for metric, value in metrics.items()}
        version = register_candidate(client, name, layout.MODEL, run, tags)

    receipt = {
        "model": f"models:/{name}@{CANDIDATE}",
        "version": int(version),
        "run_id": run.info.run_id,
        "experiment_id": run.info.experiment_id,
        "store": without_credentials(tracking_uri(store_root())),
    }
    write_json(layout.RECEIPT, receipt)
    report(f"{receipt['model']} is version {version}")
