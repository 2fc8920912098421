"""Trains the model, live in MLflow, and writes the bundle and its record."""

import time
from pathlib import Path

from capsight.bundle import Bundle
from capsight.config.schema import Config, ProbeTask
from capsight.config.sources import SourceConfig
from capsight.data.readers import recognize
from capsight.data.sampling import ExampleStream
from capsight.data.shards import Shards
from capsight.data.tokenizer import Tokenizer
from capsight.files import write_json
from capsight.models.hardware import choose_hardware
from capsight.steps import report
from capsight.steps.starting import open_start
from capsight.tracking.provenance import provenance_tags
from capsight.tracking.record import TrainingRecord
from capsight.tracking.runs import as_text, live_run
from capsight.tracking.store import open_experiment
from capsight.training.loggers import Progress
from capsight.training.starting import continue_from, with_published_weights
from capsight.training.trainer import train
from capsight.workspace import checks, layout


def run(config: Config) -> None:
    checks.check_training_and_evaluation(Path.cwd(), config)
    for task in config.evaluate.values():
        if isinstance(task, ProbeTask):
            # A wrong layout should show now, not after the training.
            recognize(task.data, SourceConfig(), labelled=True)

    hardware = choose_hardware(config.runtime.device, config.train.precision)
    in_memory = config.runtime.cache == "ram"
    images, tokens = (Shards(path, "train", in_memory) for path in (layout.PREPARED, layout.TOKENS))
    stream = ExampleStream(images, tokens, config.images, config.train)
    bundle = Bundle.untrained(config, Tokenizer.load(layout.VOCABULARY), images.classes)
    if config.start_from:
        bundle = continue_from(open_start(config.start_from), bundle, config.start_from)
    elif config.model.backbone.pretrained:
        bundle = with_published_weights(bundle)
    parameters = sum(parameter.numel() for parameter in bundle.network.parameters())
    report(f"Training {parameters:,} parameters on {stream.epoch_size:,} images ({hardware})")

    settings = config.model_dump(mode="json", exclude={"evaluate", "registry"})
    facts = {"hardware": str(hardware), "parameter_count": str(parameters)}
    record = TrainingRecord(as_text(settings), provenance_tags(Path.cwd(), config) | facts)
    with (
        open_experiment(config.runtime.experiment) as (client, _),
        live_run(client, record) as live,
    ):
        started = time.monotonic()
        loggers = (Progress(config.train.steps, report), record, live)
        train(bundle, stream, Shards(layout.PREPARED, "val"), config, hardware, loggers)
        seconds = time.monotonic() - started
        bundle.save(layout.MODEL)
        record.save(layout.TRAINING)

    summary = {
        "train_loss": record.curves["train"][-1]["loss"],
        "val_loss": record.curves["val"][-1]["loss"],
        "seconds": round(seconds, 1),
        "images_per_second": round(config.train.steps * config.train.batch_size / seconds, 1),
    }
    write_json(layout.PRETRAIN_METRICS, summary)
