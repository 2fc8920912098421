"""One thin module per DVC stage. Each has `run(stage)`."""

from pathlib import Path

from capsight.config.stage_names import Stage
from capsight.pipeline.dvc.stage import StageRun
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.process import import_quickly


def leave_empty(output: Path) -> None:
    """Writes a placeholder for a model without a vocabulary, since DVC expects every output."""
    output.mkdir(parents=True, exist_ok=True)
    (output / "empty.txt").write_text("No vocabulary is needed.\n")


def run_stage(name: Stage, task: str = "") -> None:
    # The inputs are noted first, since importing the step may take seconds.
    stage = StageRun(WorkspacePaths.of_this_stage(), name, task)
    stage.run(import_quickly(f"{__name__}.{name}").run)
