"""Reads the source, packs it into shards, and reports on it."""

from functools import partial

from capsight.config.sections.data import CORRECTIONS
from capsight.data.prepare.conclusions import labelled_lines
from capsight.data.prepare.corrections import corrections_text, read_corrections
from capsight.data.prepare.data_report import write_data_report
from capsight.data.prepare.pipeline import PROBLEMS, Preparation, prepare
from capsight.data.prepare.splits import first_captions, with_expected_splits
from capsight.data.readers import open_source
from capsight.data.shards import Shards
from capsight.errors import printable
from capsight.pipeline import checks
from capsight.pipeline.dvc.earlier_data import changes_in_reading, earlier_records
from capsight.pipeline.dvc.stage import StageRun
from capsight.pipeline.pinned import choose_tokenizer
from capsight.reporting.audits import AUDIT, audit_lines
from capsight.utils.files import original_base, read_json, write_atomically, write_json
from capsight.utils.locks import waiting_for
from capsight.utils.terminal import report
from capsight.utils.vectors import Vectors

_SIZES = {"train_images": "training", "val_images": "validation", "test_images": "test"}


def run(stage: StageRun) -> None:
    paths, config = stage.paths, stage.config
    checks.check_training_and_evaluation(paths.root, config)
    data = config.data
    base = original_base(paths.root, paths.home, data.path, data.images)
    source = open_source(data.path, data, base=base)
    expected, file = with_expected_splits(source, data), checks.corrections_file(paths, data)
    corrections = read_corrections(file) if file else []
    checks.check_objective(config, source.kind)
    facts = {"format": source.format, **expected.notes, "unused": ", ".join(source.unused)}
    report("\n".join(map(printable, labelled_lines(facts))))
    # A trial, which takes seconds: packing the images can take hours. Only a small dataset can
    # be too small for its vocabulary.
    captions, are_all = first_captions(expected) if config.model.needs_vocabulary else ([], False)
    if captions and are_all:
        choose_tokenizer(paths, config.vocabulary, config.start_from, captions)

    counts: dict[str, float] = {}

    def approve(preparation: Preparation) -> None:
        counts.update(write_data_report(preparation, paths.data_report))
        if applied := [*preparation.division.as_corrections(), *corrections]:
            write_atomically(paths.data_report / CORRECTIONS, corrections_text(applied).encode())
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
            embed=partial(_features, stage) if config.finds_similar else None,
            corrections=corrections,
            earlier=earlier_records(paths),
            approve=approve,
        )
    write_json(paths.prepare_metrics, counts)
    sizes = (f"{counts[key]} {name}" for key, name in _SIZES.items() if key in counts)
    report(" and ".join(", ".join(sizes).rsplit(", ", 1)) + " images")
    if data.test_split and "test_images" not in counts:
        report("warning: there are too few images for a test split, so validation also judges.")
    if pixel_range := Shards(paths.prepared, "train").pixel_range:
        report(f"Deep images: {pixel_range}")
    if changes := changes_in_reading(paths):
        report(
            f"This differs from what was prepared before, so the later stages are stale: "
            f"{'; '.join(changes)}. If neither the data nor its settings changed, an earlier "
            "release read or split it otherwise. Registered versions keep the data that they were "
            "trained on."
        )
    if counts["problems"]:
        report(
            f"{counts['skipped_images']} unusable images were left out, and "
            f"{counts['duplicates_across_splits']} copies of held-out ones. "
            f"All {counts['problems']} problems are listed in {paths.prepared / PROBLEMS}"
        )
    for line in audit_lines(read_json(paths.data_report / AUDIT)):
        report(line)
    report(f"Data report: {paths.data_report / 'report.html'}")


def _features(stage: StageRun, shards: Shards) -> Vectors:
    from capsight.pipeline.contexts import spare_context  # Only here, since it imports torch.

    return spare_context(stage.paths, stage.config, report).embed(shards)
