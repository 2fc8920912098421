"""Asks a remote source whether it has changed."""

from capsight.data.fingerprints import data_fingerprint
from capsight.utils.files import write_json
from capsight.workspace.dvc.stage import Stage


def run(stage: Stage) -> None:
    paths, config = stage.paths, stage.config
    write_json(
        paths.survey, {"sha256": data_fingerprint(config.data.path, config.data, paths.root)}
    )
