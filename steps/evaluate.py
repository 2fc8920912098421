"""Runs one evaluation task on the bundle."""

import tempfile
from pathlib import Path

from capsight.bundle import Bundle
from capsight.config.schema import CaptionsTask, Config
from capsight.config.sources import SourceConfig
from capsight.data.preparing import prepare
from capsight.data.readers import open_source
from capsight.data.shards import Shards
from capsight.data.splitting import with_splits
from capsight.errors import CapsightError, suggestion
from capsight.evaluation.captions import evaluate_captions
from capsight.evaluation.probe import evaluate_probe
from capsight.evaluation.samples import write_samples
from capsight.files import write_json
from capsight.models.hardware import choose_hardware
from capsight.steps import report
from capsight.training.image_pass import ImagePass
from capsight.workspace import layout


def run(config: Config, name: str = "") -> None:
    if name not in config.evaluate:
        raise CapsightError(f"evaluate has no task {name}. {suggestion(name, config.evaluate)}")
    task, folder = config.evaluate[name], layout.EVALUATION / name
    bundle = Bundle.load(layout.MODEL)
    device = choose_hardware(config.runtime.device).device
    image_pass = ImagePass(bundle.preprocessing, config.runtime, device)

    if isinstance(task, CaptionsTask):
        shards = Shards(Path(task.data), "val")
        report(f"Scoring {len(shards)} validation images")
        metrics, predictions = evaluate_captions(bundle, shards, task.decoding, image_pass)
        write_json(folder / "predictions.json", [entry._asdict() for entry in predictions])
        write_samples(predictions, shards, folder)
    else:
        options = SourceConfig()
        source = with_splits(open_source(task.data, options, labelled=True), 0.1)
        with tempfile.TemporaryDirectory() as scratch:
            counts = prepare(source, Path(scratch, "prepared"), options, report)
            metrics = evaluate_probe(
                bundle, Path(scratch, "prepared"), task.l2_grid, image_pass, report
            )
        write_json(folder / "dataset.json", {"classes": source.classes, **counts})
    write_json(layout.task_metrics(name), metrics)
    report("  ".join(f"{key} {value:.4g}" for key, value in metrics.items()))
