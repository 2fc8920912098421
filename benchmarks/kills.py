"""Kills `dvc repro` at seeded random moments, repeats it, and compares with an unbroken run.

python benchmarks/kills.py OUT [--kills 20] [--seed 0]
"""

import argparse
import contextlib
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from capsight.training.running_metrics import is_timing
from capsight.utils.files import folder_digest
from capsight.utils.process import claim_process
from capsight.utils.subprocesses import tool_environment
from commands import run, set_flags

# Everything that has a state: dropout, augmentation, AdamW, Lookahead, and the best so far.
SETTINGS = {
    "generate.scenes": {"train_images": 200, "val_images": 20, "probe_images": 30},
    "vocabulary.pieces": 90,
    "evaluate.shapes": None,
    "images.train_transforms": [
        "random_resized_crop",
        "horizontal_flip",
        "color_jitter",
        "normalize",
    ],
    "model.head.dropout": 0.1,
    "train": {"steps": 300, "batch_size": 12, "keep_optimizer": False, "checkpoint_every": 100},
    "train.checks": {"every": 70, "keep_best": {"metric": "val/loss", "better": "lower"}},
    "runtime": {"workers": 0, "log_every": 7, "validate_every": 45},
    "runtime.resume.every_seconds": 1,
}
REPRO = ("dvc", "repro", "pretrain")
VICTIMS = ("all processes", "the stage", "DVC")


def outcome(root: Path) -> dict[str, Any]:
    claim_process()  # It turns MLflow's telemetry off.
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{root}/mlflow.db")
    runs = client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )
    history = {
        name: sorted(
            (point.step, None if name.startswith("system/") or is_timing(name) else point.value)
            for point in client.get_metric_history(runs[0].info.run_id, name)
        )
        for name in runs[0].data.metrics
        if not name.startswith("system/")
    }
    weights = [
        folder_digest(root / "artifacts" / name) for name in ("model", "training/checkpoints")
    ]
    return {"runs": [run.info.status for run in runs], "weights": weights, "history": history}


def kill_at(root: Path, seconds: float, victim: str, in_a_write: bool) -> str | None:
    """Where the run was, or None if it ended first."""
    log = root / "killed.log"
    with log.open("w") as file:
        environment = tool_environment() | {"OMP_NUM_THREADS": "1"}
        dvc = subprocess.Popen(REPRO, cwd=root, env=environment, stdout=file, stderr=file)
    with contextlib.suppress(subprocess.TimeoutExpired):
        dvc.wait(seconds)
    while in_a_write and dvc.poll() is None and not _is_writing(root):
        time.sleep(0.001)
    if dvc.poll() is not None:
        return None
    first = psutil.Process(dvc.pid)
    family = [first, *first.children(recursive=True)]
    stage = [process for process in family if _is_the_stage(process)][:1]  # Then come its forks.
    for process in {"all processes": family, "the stage": stage or [first], "DVC": [first]}[victim]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    dvc.wait()
    steps = [line.split()[1] for line in log.read_text().splitlines() if line.startswith("step ")]
    return (f"after step {steps[-1]}" if steps else "at the start") + ", mid-write" * _is_writing(
        root
    )


def _is_the_stage(process: psutil.Process) -> bool:
    """DVC's own child may be a shell."""
    with contextlib.suppress(psutil.Error):
        return process.cmdline()[-2:] == ["stage", "pretrain"]
    return False


def _is_writing(root: Path) -> bool:
    return any(root.glob(".capsight/runs/*/checkpoints/draft"))


def fresh_copy(template: Path, root: Path) -> Path:
    shutil.rmtree(root, ignore_errors=True)
    return shutil.copytree(template, root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    out, draws = arguments.out.resolve(), random.Random(arguments.seed)
    if not (template := out / "template").exists():
        run("capsight", "init", template, *set_flags(SETTINGS))
    run("dvc", "repro", "tokenize", cwd=template)

    unbroken, started = fresh_copy(template, out / "unbroken"), time.monotonic()
    run(*REPRO, cwd=unbroken, threads=1)
    duration, expected, failures = time.monotonic() - started, outcome(unbroken), 0
    points = sum(map(len, expected["history"].values()))
    print(f"unbroken: {duration:.0f} s, {points} points, weights {expected['weights'][0][:12]}")
    for number in range(arguments.kills):
        seconds, victim, workers = (
            draws.uniform(0, duration),
            draws.choice(VICTIMS),
            draws.randrange(3),
        )
        in_a_write, root = number % 4 == 3, out / f"killed-{number}"
        victim = VICTIMS[0] if in_a_write else victim
        while not (place := kill_at(fresh_copy(template, root), seconds, victim, in_a_write)):
            seconds *= 0.9
        params = root / "params.yaml"
        params.write_text(params.read_text().replace("workers: 0", f"workers: {workers}"))
        run(*REPRO, cwd=root, threads=1)
        found = outcome(root)
        differing = [part for part in expected if found[part] != expected[part]]
        failures += bool(differing)
        verdict = f"DIFFERS in {', '.join(differing)}" if differing else "identical"
        print(
            f"{seconds:5.1f} s  killed {victim} {place}; then {workers} workers: {verdict}",
            flush=True,
        )
    print(f"{arguments.kills - failures} of {arguments.kills} identical")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
