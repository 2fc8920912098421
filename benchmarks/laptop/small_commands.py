"""Commands that do little, on a few generated scenes."""

import statistics
import time
from pathlib import Path
from typing import Any

from commands import run, set_flags

_ROUNDS = 3
_SETTINGS = {"train.steps": 1, "generate.scenes.train_images": 400, "evaluate.shapes": None}
_SETTINGS |= {"generate.scenes.val_images": 20, "optimizer.schedule.warmup_steps": 0}


def _as_installed(checkout: Path, tree: Path) -> str:
    """A folder for PYTHONPATH."""
    (tree / "capsight").mkdir(parents=True)
    for part in (
        *(checkout / "capsight").iterdir(),
        *(checkout / n for n in ("flows", "models", "steps")),
    ):
        (tree / "capsight" / part.name).symlink_to(part.resolve())
    return str(tree)


def measure(_: Path, scratch: Path, earlier: Path | None) -> dict[str, Any]:
    sides = {"now": ""} | ({"earlier": _as_installed(earlier, scratch / "tree")} if earlier else {})
    seconds: dict[str, list[float]] = {}

    def timed(side: str, *words: str | Path) -> float:
        started, root = time.perf_counter(), scratch / side
        root.mkdir(exist_ok=True)
        run("env", f"PYTHONPATH={sides[side]}", "capsight", *words, cwd=root)
        return time.perf_counter() - started

    for side in sides:
        timed(side, "init", *set_flags(_SETTINGS))
        timed(side, "run")
    for seed in range(1, _ROUNDS + 1):
        one_step = ("run", "--set", f"train.seed={seed}")
        promote = ("promote", "--force", "--reason", "to time it")
        for name, words in {
            "one step": one_step,
            "nothing to do": one_step,
            "promote": promote,
        }.items():
            for side in sides:
                seconds.setdefault(f"{name}, {side}", []).append(timed(side, *words))
    return {name: statistics.median(each) for name, each in seconds.items()}
