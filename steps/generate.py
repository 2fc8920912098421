"""Draws the synthetic scenes."""

from capsight.data.scenes import generate_scenes
from capsight.pipeline import checks
from capsight.pipeline.dvc.stage import StageRun
from capsight.utils.terminal import report


def run(stage: StageRun) -> None:
    paths, config = stage.paths, stage.config
    checks.check_source(paths.root, config)
    for scenes in config.generate.values():
        report(f"Drawing {scenes.train_images + scenes.val_images} captioned scenes")
        generate_scenes(scenes, paths.scenes)
