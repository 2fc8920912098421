"""Asks a remote source whether it has changed."""

from capsight.data.fingerprints import data_fingerprint
from capsight.pipeline.dvc.stage import StageRun
from capsight.utils.files import original_base, write_json


def run(stage: StageRun) -> None:
    paths, config = stage.paths, stage.config
    base = original_base(paths.root, paths.home, config.data.path, config.data.images)
    write_json(paths.survey, {"sha256": data_fingerprint(config.data.path, config.data, base)})
