"""One thin module per DVC stage. Each has `run(stage)`."""

from pathlib import Path

from capsight.pipeline.dvc.stage import Stage
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.process import import_quickly


def leave_empty(output: Path) -> None:
    """Labelled data has no text, yet DVC expects every stage's output."""
    output.mkdir(parents=True, exist_ok=True)
    (output / "empty.txt").write_text("The data has no captions.\n")


def run_stage(name: str, task: str = "") -> None:
    # The inputs are noted first, since importing the step may take seconds.
    stage = Stage(WorkspacePaths.of_this_stage(), name, task)
    step = import_quickly(f"{__name__}.{name}")
    stage.run(
        step.run, keeps_its_own_work=name in ("code", "survey", "prepare", "pretrain", "register")
    )
