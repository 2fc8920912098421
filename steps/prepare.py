"""Reads the source, packs it into shards, and reports on it."""

from pathlib import Path

from capsight.config.schema import Config
from capsight.data.prepare.data_report import write_data_report
from capsight.data.prepare.pipeline import PROBLEMS, prepare
from capsight.data.prepare.splits import first_captions, with_background, with_splits
from capsight.data.readers import open_source
from capsight.utils.files import write_json
from capsight.utils.terminal import report
from capsight.workspace import checks
from capsight.workspace import paths as layout
from capsight.workspace.dvc.dependencies import warning_of_unwatched
from capsight.workspace.pinned import choose_tokenizer


def run(config: Config) -> None:
    checks.check_training_and_evaluation(Path.cwd(), config)
    data = config.data
    source = with_background(with_splits(open_source(data.path, data), data.validation_share))
    checks.check_objective(config, source.kind)
    # A trial, which takes seconds: packing the images can take hours. Only a small dataset can
    # be too small for its vocabulary.
    captions, are_all = first_captions(source)
    if captions and are_all:
        choose_tokenizer(config, captions)

    source = warning_of_unwatched(source, Path.cwd(), data, report)
    workers, ray = config.runtime.workers, config.runtime.ray
    prepare(
        source, layout.PREPARED, data, report, drafts=layout.PREPARING, workers=workers, ray=ray
    )
    counts = write_data_report(layout.PREPARED, layout.DATA_REPORT)
    write_json(layout.PREPARE_METRICS, counts)
    report(f"{counts['train_images']} training and {counts['val_images']} validation images")
    if counts["problems"]:
        report(
            f"{counts['skipped_images']} images were left out, and "
            f"{counts['duplicates_across_splits']} are in two splits. "
            f"All {counts['problems']} problems are listed in {layout.PREPARED / PROBLEMS}"
        )
    report(f"Data report: {layout.DATA_REPORT / 'report.html'}")
