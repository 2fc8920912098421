"""Writes down each stage's code and unlisted data, so that DVC sees them change."""

from capsight.pipeline.dvc.code_stamps import write_code_stamps
from capsight.pipeline.dvc.stage import StageRun


def run(stage: StageRun) -> None:
    write_code_stamps(stage.paths, stage.config)
