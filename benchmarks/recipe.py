"""Recipes against each other on Flickr8k, at equal time on one core, by `capsight sweep`.

python benchmarks/recipe.py DATA OUT STUDY [--only NAME...] [--seeds N...]

DATA holds flickr8k/ and cifar10.tar.gz; the studies are in recipe.yaml. A schedule needs its length
beforehand, so a recipe that has none is timed once, and given the steps that fill the study's
minutes. Results gather in OUT/STUDY.json. Run again, it skips finished trials.
"""

import argparse
import contextlib
import json
import math
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from capsight.config.documents import flatten, read_document
from capsight.config.loading import load_config
from capsight.config.preset_files import preset_overrides
from capsight.data.sampler import ExampleStream
from capsight.data.shards import Shards
from capsight.data.text.tokenizer import Tokenizer
from capsight.inference.bundle import Bundle
from capsight.models.hardware import choose_hardware, to_device
from capsight.pipeline.paths import WorkspacePaths
from capsight.reporting.markdown import table
from capsight.training.execution import executing
from capsight.training.optim.schedules import resolution_at
from capsight.training.step import training_step
from capsight.training.trainer import Job, optimizer_for
from capsight.utils.files import read_json, write_json
from capsight.utils.process import claim_process
from commands import preset_flags, run, set_flags

STUDIES = read_document(Path(__file__).with_suffix(".yaml"))
_WARMUP_SHARE, _TIMED_STEPS = 0.05, 7


def seconds_per_step(overrides: dict[str, Any]) -> float:
    """With its loading, and over all of its resolutions."""
    config = load_config(WorkspacePaths.params, overrides)
    hardware = choose_hardware(precision=config.train.precision)
    bundle = Bundle.untrained(config, Tokenizer.load(WorkspacePaths.vocabulary))
    shards = (
        Shards(folder, "train") for folder in (WorkspacePaths.prepared, WorkspacePaths.tokens)
    )
    stream = ExampleStream(*shards, config.images, config.train)
    job = Job.of(bundle, stream, config.train, config.optimizer)
    network, device = bundle.network.place(hardware.device), hardware.device
    optimizer = optimizer_for(job, config.runtime, hardware)

    def timed(step: int) -> float:
        started = time.perf_counter()
        passes = [
            (job.source.on_device(pixels, device), to_device(t, device))
            for pixels, t, _ in job.source(step)
        ]
        training_step(network, optimizer, passes, hardware)["loss"].item()
        return time.perf_counter() - started

    sizes = [resolution_at(config.images, step, job.steps) for step in range(job.steps)]
    with executing(network, config.train, hardware):
        times = {
            size: median(timed(sizes.index(size) + n) for n in range(_TIMED_STEPS))
            for size in set(sizes)
        }
    return fmean(times[size] for size in sizes)


def variant(recipe: dict[str, Any], study: dict[str, Any]) -> dict[str, Any]:
    """A recipe with no length of its own is given the steps that fill the study's minutes."""
    overrides = flatten(recipe)
    if preset := overrides.pop("preset", None):
        overrides = preset_overrides(preset) | overrides
    if "train.steps" not in overrides:
        steps = round(60 * study["minutes"] / _timed_once(overrides))
        warmup = round(_WARMUP_SHARE * steps)
        overrides |= {"train.steps": steps, "optimizer.schedule.warmup_steps": warmup}
    every = math.ceil(overrides["train.steps"] / study.get("validations", 1))
    return overrides | {"runtime.validate_every": every}


def _timed_once(overrides: dict[str, Any]) -> float:
    known = read_json(Path("timings.json")) if Path("timings.json").exists() else {}
    if (key := json.dumps(overrides, sort_keys=True)) not in known:
        write_json(Path("timings.json"), known := known | {key: seconds_per_step(overrides)})
    return float(known[key])


def result(trial: dict[str, Any]) -> dict[str, Any]:
    from capsight.tracking.store import open_store

    with open_store(WorkspacePaths.find(Path()).store) as client:
        found = client.get_run(trial["run_id"])
        losses, rates = (
            sorted(
                (point.step, point.value)
                for point in client.get_metric_history(trial["run_id"], name)
            )
            for name in ("val/loss", "train/images_per_second")
        )
    # Throughput leaves validation out, and so does this.
    size, steps = int(found.data.params["train.batch_size"]), [0, *(step for step, _ in rates)]
    spans = [(start, end, size / rate) for start, (end, rate) in zip(steps, rates, strict=False)]
    curve = [
        (sum(max(0, min(end, step) - start) * each for start, end, each in spans) / 60, loss)
        for step, loss in losses
    ]
    scores = {
        k.removeprefix("eval/"): v for k, v in found.data.metrics.items() if k.startswith("eval/")
    }
    return {"setting": trial["setting"], "steps": losses[-1][0], "curve": curve, **scores}


def main() -> None:
    claim_process()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], metavar="N")
    arguments = parser.parse_args()
    data, root, study = arguments.data.resolve(), arguments.out.resolve(), STUDIES[arguments.study]
    if not root.exists():
        settings = {"runtime": {"workers": 0, "resume": {"every_seconds": 120}}}
        # The study chooses by the development split, and is judged on CIFAR-10.
        flags = [*preset_flags("small"), *set_flags(settings | {"data.test_split": False})]
        run("capsight", "init", root, "--data", data / "flickr8k", *flags)
    run("dvc", "repro", "tokenize", cwd=root)
    torch.set_num_threads(1)
    tasks = flatten({"evaluate": study["evaluate"]})
    tasks |= (
        {"evaluate.cifar10.data": str(data / "cifar10.tar.gz")}
        if "cifar10" in study["evaluate"]
        else {}
    )
    with contextlib.chdir(root):
        variants = {
            name: variant(recipe, study)
            for name, recipe in study["recipes"].items()
            if name in (arguments.only or study["recipes"])
        }
        sweep = Path(f"{arguments.study}.yaml")
        write_json(sweep, {"set": tasks, "variants": variants, "seeds": arguments.seeds})
        trials = json.loads(run("capsight", "sweep", sweep, "--json", threads=1))["trials"]
        results = {trial["name"]: result(trial) for trial in trials}
    kept = root / f"{arguments.study}.json"
    write_json(kept, (read_json(kept) if kept.exists() else {}) | results)
    scores = ["captions/cider_d", "cifar10/top1", "cifar10/top1_untrained"]
    rows = [
        [name, str(value["steps"]), f"{value['curve'][-1][0]:.1f}", f"{value['curve'][-1][1]:.3f}"]
        + [f"{value[score]:.3f}" if score in value else "" for score in scores]
        for name, value in results.items()
    ]
    print(table([["recipe", "steps", "minutes", "validation loss", *scores], *rows]))


if __name__ == "__main__":
    main()
