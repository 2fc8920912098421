"""Reads the source, packs it into shards, and reports on it."""

from pathlib import Path

from capsight.data.prepare.conclusions import labelled_lines
from capsight.data.prepare.data_report import write_data_report
from capsight.data.prepare.pipeline import PROBLEMS, prepare
from capsight.data.prepare.splits import first_captions, with_background, with_splits
from capsight.data.readers import open_source
from capsight.data.shards import Shards
from capsight.errors import printable
from capsight.pipeline import checks
from capsight.pipeline.dvc.earlier_data import changes_in_reading
from capsight.pipeline.dvc.stage import StageRun
from capsight.pipeline.pinned import choose_tokenizer
from capsight.utils.files import original_base, write_json
from capsight.utils.locks import waiting_for
from capsight.utils.terminal import report


def run(stage: StageRun) -> None:
    paths, config = stage.paths, stage.config
    checks.check_training_and_evaluation(paths.root, config)
    data = config.data
    base = original_base(paths.root, paths.home, data.path, data.images)
    source = open_source(data.path, data, base=base)
    source = with_background(with_splits(source, data.validation_share))
    checks.check_objective(config, source.kind)
    facts = {"format": source.format, **source.notes, "unused": ", ".join(source.unused)}
    report("\n".join(map(printable, labelled_lines(facts))))
    # A trial, which takes seconds: packing the images can take hours. Only a small dataset can
    # be too small for its vocabulary.
    captions, are_all = first_captions(source) if config.model.needs_vocabulary else ([], False)
    if captions and are_all:
        choose_tokenizer(paths, config.vocabulary, config.start_from, captions)

    counts: dict[str, float] = {}

    def approve(drafts: Path, warnings: list[str]) -> None:
        counts.update(write_data_report(drafts, paths.data_report, warnings))
        stage.verify()

    workers, ray = config.runtime.workers, config.runtime.ray
    with waiting_for(paths.lock_file("preparing"), report, "another run to pack its data"):
        prepare(
            source,
            paths.prepared,
            data,
            report,
            drafts=paths.preparing,
            workers=workers,
            ray=ray,
            approve=approve,
        )
    write_json(paths.prepare_metrics, counts)
    report(f"{counts['train_images']} training and {counts['val_images']} validation images")
    if pixel_range := Shards(paths.prepared, "train").pixel_range:
        report(f"Deep images: {pixel_range}")
    if changes := changes_in_reading(paths):
        report(
            f"This differs from what was prepared before, so the later stages are stale: "
            f"{'; '.join(changes)}. If neither the data nor its settings changed, an earlier "
            "release misread it. Registered versions keep the data that they were trained on."
        )
    if counts["problems"]:
        report(
            f"{counts['skipped_images']} images were left out, and "
            f"{counts['duplicates_across_splits']} are in two splits. "
            f"All {counts['problems']} problems are listed in {paths.prepared / PROBLEMS}"
        )
    report(f"Data report: {paths.data_report / 'report.html'}")
