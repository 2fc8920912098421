"""Draws the synthetic scenes."""

from pathlib import Path

from capsight.config.schema import Config
from capsight.data.scenes import generate_scenes
from capsight.utils.terminal import report
from capsight.workspace import checks
from capsight.workspace import paths as layout


def run(config: Config) -> None:
    checks.check_source(Path.cwd(), config)
    for scenes in config.generate.values():
        report(f"Drawing {scenes.train_images + scenes.val_images} captioned scenes")
        generate_scenes(scenes, layout.SCENES)
