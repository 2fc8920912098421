"""What starting, DVC, tracking and checkpoints cost, and parallel trials gain."""

import subprocess
import time
from pathlib import Path
from typing import Any

import psutil

from capsight.utils.files import folder_digest
from capsight.utils.subprocesses import tool_environment
from commands import run, set_flags
from speed.racing import ratio, spread

_WARM_SECONDS = 20


def bookkeeping_share(
    root: Path, preset: str, data: Path | None, seconds: float
) -> dict[str, float]:
    """By processor time, since two whole runs differ by far more than 2% on a shared machine.

    Training has one thread, so all other threads and processes of the stage keep its books. To
    them are added the main thread's own waits and copies, which the run reports.
    """
    settings = {"vocabulary.pad": True, "train.steps": 10**6, "runtime.workers": 0}
    settings |= {"runtime.log_every": 10}
    source = ("--data", data) if data else ()
    run("capsight", "init", root, "--preset", preset, *source, *set_flags(settings))
    run("dvc", "repro", "tokenize", cwd=root)
    with subprocess.Popen(
        ["capsight", "stage", "pretrain"],
        cwd=root,
        env=tool_environment() | {"OMP_NUM_THREADS": "1"},
        stderr=subprocess.PIPE,
        text=True,
    ) as stage:
        try:
            assert stage.stderr
            assert any(line.startswith("step 1/") for line in stage.stderr)
            time.sleep(_WARM_SECONDS)  # MLflow makes its store once.
            process, started = psutil.Process(stage.pid), time.monotonic()
            before = _processor_seconds(process)
            time.sleep(seconds)
            after, elapsed = _processor_seconds(process), time.monotonic() - started
        finally:
            stage.terminate()
            stage.communicate()
    from capsight.tracking.event_log import EventLog

    (event_log,) = root.glob(".capsight/runs/*/spool")
    shares = {name: (after[name] - before[name]) / elapsed for name in after}
    first, *_, last = (event for event in EventLog(event_log).read()[0] if "step" in event)
    waited = last["metrics"]["train/seconds_saving"]
    shares["waiting"] = waited / ((last["time"] - first["time"]) / 1000)
    return shares | {"total": sum(shares.values())}


def _processor_seconds(stage: psutil.Process) -> dict[str, float]:
    others = [thread for thread in stage.threads() if thread.id != stage.pid]
    return {
        "writing": sum(thread.user_time + thread.system_time for thread in others),
        "tracking": sum(sum(child.cpu_times()[:2]) for child in stage.children(recursive=True)),
    }


def idle_repro(root: Path, rounds: int) -> dict[str, Any]:
    """On the default data, with a model that is hardly trained."""
    run("capsight", "init", root, *set_flags({"train.steps": 2}))
    run("dvc", "repro", cwd=root)
    times: dict[str, dict[str, Any]] = {"repro": {"rounds": []}, "status": {"rounds": []}}
    for _ in range(rounds):
        for command, value in times.items():
            started = time.perf_counter()
            said = run("dvc", command, cwd=root)
            assert "Running stage" not in said.replace("Running stage 'code'", "")
            value["rounds"].append(time.perf_counter() - started)
    seconds = {name: value | spread(value["rounds"]) for name, value in times.items()}
    return {"seconds": seconds, "ratio": ratio(times["repro"], times["status"])}


def _seconds(*command: str, cwd: Path, threads: int | None = None) -> float:
    started = time.perf_counter()
    run(*command, cwd=cwd, threads=threads)
    return time.perf_counter() - started


def start_up(root: Path, rounds: int) -> dict[str, Any]:
    """`capsight run` on the default data, with no server running."""
    run("capsight", "init", root, *set_flags({"train.steps": 1}))
    run("capsight", "run", cwd=root)
    times: dict[str, list[float]] = {"one step": [], "nothing to do": []}
    for seed in range(1, rounds + 1):
        for item in times.values():
            item.append(_seconds("capsight", "run", "--set", f"train.seed={seed}", cwd=root))
    return {name: spread(value) for name, value in times.items()}


def parallel_sweep(folder: Path) -> dict[str, Any]:
    """Eight short one-thread trials of `scenes`, each way in a new workspace."""
    seconds, models = {}, []
    for jobs in (1, 2):
        run("capsight", "init", root := folder / f"jobs-{jobs}")
        (root / "seeds.yaml").write_text(f"seeds: {list(range(8))}\nset: {{train.steps: 250}}")
        seconds[jobs] = _seconds(
            "capsight", "sweep", "seeds.yaml", f"--jobs={jobs}", cwd=root, threads=1
        )
        models.append(
            {folder_digest(path) for path in root.glob(".capsight/work/*/*/artifacts/model")}
        )
    same = len(models[0] & models[1])
    return {"seconds": seconds, "ratio": seconds[2] / seconds[1], "equal_models": same}
