"""Asks a remote source whether it has changed."""

from capsight.config.schema import Config
from capsight.data.fingerprints import fingerprint
from capsight.utils.files import write_json
from capsight.workspace import paths as layout


def run(config: Config) -> None:
    write_json(layout.SURVEY, {"sha256": fingerprint(config.data.path, config.data)})
