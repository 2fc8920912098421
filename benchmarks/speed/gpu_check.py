"""The first ten minutes on a GPU: its tests, then the default model's speed.

Each part has a process of its own, so that a crash or a hang costs only that part.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any
from xml.etree import ElementTree

import torch

from capsight.config.documents import parse_assignments
from capsight.config.loading import config_from_presets, resolve
from capsight.config.schema import Config
from capsight.inference.bundle import Bundle
from capsight.inference.frozen.precisions import VARIABLE
from capsight.inference.predictor import PredictionRequest, Predictor
from capsight.models.hardware import choose_hardware
from capsight.reporting.markdown import table
from capsight.training.trainer import Job, train
from capsight.utils.process import claim_process
from speed import sides
from speed.corpus import Corpus
from speed.synthetic import write_coco

GOAL, SECONDS, SECONDS_OF_TESTS = 3000, 570, 210
ROOT = Path(__file__).resolve().parents[2]
_ON_DEVICE = {"images.decode_on_device": True}
_COMPILED = _ON_DEVICE | {"train.compile": "all"}
# The second compilation finds most of its kernels in torch's cache.
VARIANTS: dict[str, dict[str, Any]] = {
    "capsight": {},
    "with decode_on_device": _ON_DEVICE,
    "and compile: all": _COMPILED,
    "and cuda_graphs": _COMPILED | {"train.cuda_graphs": True},
}
Figures = dict[str, Any]


class Reports(list[Mapping[str, float]]):
    def __init__(self, on_report: Callable[[], None]) -> None:
        self._on_report = on_report

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.append(metrics)
        self._on_report()


def capsight_side(corpus: Corpus, config: Config, profile: Path | None) -> Figures:
    """The real trainer, with its loader. Its first two reports are the warm-up."""
    hardware = choose_hardware(config.runtime.device, config.train.precision)
    bundle = Bundle.untrained(config, corpus.tokenizer())
    job = Job.of(bundle, corpus.stream(config), config.train, config.optimizer)
    profiler = torch.profiler.profile()
    count = 1 + job.steps // config.runtime.log_every

    def on_report() -> None:
        # Only the last report's steps, which the median then leaves out.
        if profile and len(reports) == count - 1:
            profiler.start()
        elif profile and len(reports) == count:
            profiler.stop()

    reports, started = Reports(on_report), time.perf_counter()
    train(job, config.runtime, hardware, [reports])
    seconds = time.perf_counter() - started
    if profile:
        profiler.export_chrome_trace(str(profile.with_suffix(".json.gz")))
        busiest = (
            "self_device_time_total" if hardware.device.type == "cuda" else "self_cpu_time_total"
        )
        profile.write_text(profiler.key_averages().table(sort_by=busiest, row_limit=40))
    names = [
        item
        for item in ("images_per_second", "data_wait_share", "mfu")
        if f"train/{item}" in reports[-1]
    ]
    steady = {name: median(report[f"train/{name}"] for report in reports[2:-1]) for name in names}
    return steady | {"seconds": seconds, "loss": reports[-1]["train/loss"]}


def plain_side(set_up: Callable[[], sides.Round], device: str) -> Figures:
    work, rates = set_up(), []
    for _ in range(4):
        started, images = time.perf_counter(), work()
        if device == "cuda":
            torch.cuda.synchronize()
        rates.append(images / (time.perf_counter() - started))
    return {"images_per_second": median(rates[1:])}


def predicting_side(corpus: Corpus, config: Config, count: int, precision: str) -> Figures:
    """A frozen backbone on JPEG files, which threads decode while the device works."""
    os.environ[VARIABLE] = precision
    frozen = resolve(config, {"model.backbone.frozen": True})
    predictor = Predictor(Bundle.untrained(frozen, corpus.tokenizer()), config.runtime.device)
    files = [path for path, _ in corpus.samples(count)]

    def work() -> int:
        return sum(1 for _ in predictor.rows(files, PredictionRequest(), batch_size=128))

    return plain_side(lambda: work, config.runtime.device) | {"tower": str(predictor.encoder)}


def _serve(side: Callable[[], Figures], line: Connection) -> None:
    claim_process()
    try:
        figures = side()
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None
        line.send(figures | {"peak_gpu_bytes": peak})
    except Exception:
        line.send({"error": traceback.format_exc()})


def apart(side: Callable[[], Figures], seconds: float) -> Figures:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(side, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(max(0, seconds)) else {"error": "out of time"}
    except EOFError:
        return {"error": "its process died"}
    finally:
        process.join(2)
        process.kill()


def tested(device: str, out: Path) -> Figures:
    listing = out / "tests.xml"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "gpu",
        "-q",
        "--junitxml",
        str(listing),
        "tests/gpu",
    ]
    others = ["tests/models/test_reference.py", "tests/training/test_ranks.py"]
    with (out / "tests.txt").open("w") as log:
        try:
            arguments = others if device == "cuda" else ["--simulate-gpu"]
            limit = SECONDS_OF_TESTS if device == "cuda" else None
            done = subprocess.run(
                [*command, *arguments], cwd=ROOT, stdout=log, stderr=log, timeout=limit
            )
        except subprocess.TimeoutExpired:
            return {"error": "out of time"}
    suite = ElementTree.parse(listing).find("testsuite") if listing.exists() else None
    counts = (
        {key: int(suite.attrib[key]) for key in ("tests", "failures", "errors", "skipped")}
        if suite is not None
        else {}
    )
    return counts | ({"error": f"see {log.name}"} if done.returncode else {})


def measure(
    results: Figures, arguments: argparse.Namespace, scratch: Path, deadline: float
) -> None:
    device, on_gpu = arguments.device, arguments.device == "cuda"
    batch, steps = (256, 10) if on_gpu else (4, 2)
    settings: dict[str, Any] = {
        "train": {"batch_size": batch, "micro_batch_size": batch, "steps": 6 * steps}
    }
    settings["runtime"] = {"device": device, "log_every": steps}
    changes = (settings, parse_assignments(arguments.set))
    config = config_from_presets(["virtex"], *changes)
    corpus = Corpus(write_coco(scratch / "coco", 256 if on_gpu else 16), scratch)
    corpus.prepare()
    parts: dict[str, Callable[[], Figures]] = {
        "baseline": partial(
            plain_side, partial(sides.plain_training, corpus, config, steps, True), device
        ),
        "bare backbone": partial(plain_side, partial(sides.bare_backbone, config, steps), device),
    }
    for name, precision in (("fp32", "fp32"), ("half precision", "auto"))[: 1 + on_gpu]:
        parts[f"predict in {name}"] = partial(predicting_side, corpus, config, 8 * batch, precision)
    # Compiling takes a CPU minutes, and shows nothing about a GPU.
    for number, (name, value) in enumerate(list(VARIANTS.items())[: None if on_gpu else 2], 1):
        profile = arguments.out / f"profile-{number}.txt"
        parts[name] = partial(
            capsight_side, corpus, config_from_presets(["virtex"], *changes, value), profile
        )
    for name, side in parts.items():
        print(f"Measuring {name}", file=sys.stderr, flush=True)
        results["sides"][name] = apart(side, deadline - time.monotonic())


def summary(results: Figures) -> str:
    rows = [["", "images/s", "waiting for data", "MFU"]]
    for name, value in results["sides"].items():
        rate = (
            value["error"].strip().splitlines()[-1]
            if "error" in value
            else f"{value['images_per_second']:,.1f}"
        )
        rows.append(
            [
                name,
                rate,
                *(f"{value[k]:.1%}" if k in value else "" for k in ("data_wait_share", "mfu")),
            ]
        )
    goal = f"The goal is {GOAL:,} images/s on one H100."
    return "\n".join([results["hardware"], f"Tests: {results['tests']}", "", table(rows), "", goal])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments, started = parser.parse_args(), time.monotonic()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To try this check without one, add DEVICE=cpu.")
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    machine = f"{choose_hardware(arguments.device)}; torch {torch.__version__}"
    results: Figures = {"hardware": machine, "tests": tested(arguments.device, out), "sides": {}}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            measure(results, arguments, Path(scratch), started + SECONDS)
    finally:
        results["seconds"] = time.monotonic() - started
        (out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
        print(summary(results))
    return any("error" in item for item in (results["tests"], *results["sides"].values()))


if __name__ == "__main__":
    sys.exit(main())
