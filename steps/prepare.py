"""Reads the source and packs it into shards."""

from pathlib import Path

from capsight.config.schema import Config
from capsight.data.preparing import prepare
from capsight.data.readers import read_captioned
from capsight.files import write_json
from capsight.steps import report
from capsight.steps.starting import choose_tokenizer
from capsight.workspace import checks, layout


def run(config: Config) -> None:
    checks.check_training_and_evaluation(Path.cwd(), config)
    source = read_captioned(config.data)
    # A trial, which takes seconds: packing the images can take hours.
    captions = (caption for sample in source.splits["train"] for caption in sample.captions)
    choose_tokenizer(config, captions)

    counts = prepare(source, layout.PREPARED, config.data.max_skipped_share, report)
    write_json(layout.PREPARE_METRICS, counts)
    report(f"{counts['train_images']} training and {counts['val_images']} validation images")
    if counts["problems"]:
        report(f"Left out: {counts['problems']}, listed in {layout.PREPARED / 'problems.txt'}")
