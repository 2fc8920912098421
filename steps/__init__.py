"""One thin module per DVC stage. Each has `run(config)`, and runs in the workspace's root."""

from pathlib import Path


def leave_empty(output: Path) -> None:
    """Labelled data has no text, yet DVC expects every stage's output."""
    output.mkdir(parents=True, exist_ok=True)
    (output / "empty.txt").write_text("The data has no captions.\n")
