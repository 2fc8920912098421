"""capsight against the published recipe in plain PyTorch, and against open_clip's loaders.

PYTHONPATH=benchmarks python -m speed COCO OUT.json [--only NAME...] [--rounds 5]
"""

import argparse
import json
import platform
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from capsight.config.loading import config_from_presets
from capsight.config.schema import Config
from capsight.models.hardware import choose_hardware
from capsight.reporting.markdown import table
from speed import sides
from speed.corpus import Corpus
from speed.racing import Side, race, ratio

SMALL = {
    "images.resolution": 96,
    "model.backbone.name": "resnet18",
    "model.head": {"width": 256, "heads": 4, "feedforward": 1024},
}
MEMORY_OPTIONS = {"train.recompute": True, "runtime.resume.in_background": False}
_SECONDS_OF_BOOKKEEPING = 150  # Several checkpoints.


def _config(*changes: Mapping[str, Any]) -> Config:
    return config_from_presets(
        ["virtex"], {"train.batch_size": 32, "train.precision": "fp32"}, *changes
    )


def races(corpus: Corpus) -> dict[str, dict[str, Side]]:
    """In each, the first side is the baseline and the second is capsight."""
    fastest, default, small = choose_hardware(), _config(), _config(SMALL)
    scale = 20 if fastest.device.type == "cuda" else 1

    def steps(config: Config, count: int) -> dict[str, Side]:
        return {
            "baseline": partial(sides.plain_training, corpus, config, count * scale),
            "capsight": partial(sides.our_training, corpus, config, count * scale),
            "bare backbone": partial(sides.bare_backbone, config, count * scale),
        }

    def with_loader(config: Config, count: int) -> dict[str, Side]:
        return {
            "baseline": partial(sides.plain_training, corpus, config, count * scale, True),
            "capsight": partial(sides.our_training, corpus, config, count * scale, True),
        }

    loaders: dict[str, Side] = {
        "baseline": partial(sides.plain_loading, corpus, default),
        "capsight": partial(sides.our_loading, corpus, default, "whole"),
        "capsight, shrink_to 256": partial(sides.our_loading, corpus, default, "shrunk"),
        "capsight, a worker's part": partial(sides.our_loading, corpus, default, "whole", False),
    }
    for kind in ("csv", "webdataset") if find_spec("webdataset") else ():  # The extra `bench`.
        loaders[f"open_clip {kind}"] = partial(sides.open_clip_loading, corpus, default, kind)
    at_64 = _config({"images.resolution": 64})
    found = {
        "step_default": steps(default, 1),
        "step_small": steps(small, 5),
        "training_small": with_loader(small, 5),
        "loader": loaders,
        "loader_small": {
            "baseline": partial(sides.plain_loading, corpus, at_64),
            "capsight": partial(sides.our_loading, corpus, at_64, "small"),
        },
        "beam_search": {
            "baseline": partial(sides.searching, default, False),
            "capsight": partial(sides.searching, default, True),
        },
        "memory": {
            "baseline": partial(sides.plain_training, corpus, default, 1),
            "capsight": partial(sides.our_training, corpus, _config(MEMORY_OPTIONS), 1, saves=True),
        },
    }
    if fastest.precision != "fp32":
        found["training_lower_precision"] = with_loader(_config({"train.precision": "auto"}), 2)
    return found


def measure(
    results: dict[str, Any], coco: Path, scratch: Path, only: list[str], rounds: int
) -> None:
    corpus = Corpus(coco, scratch)
    corpus.write()
    for name, value in races(corpus).items():
        if only and name not in only:
            continue
        print(f"Measuring {name}", file=sys.stderr, flush=True)
        raced = results["races"][name] = race(value, 1 if name == "memory" else rounds)
        for side in raced.values():
            side["speedup"] = ratio(side, raced["baseline"])
            side["memory_ratio"] = side["peak_bytes"] / raced["baseline"]["peak_bytes"]
        print({side: f"{value['median']:.4g}" for side, value in raced.items()}, file=sys.stderr)
        if name != "memory":
            results["speedup"][name] = raced["capsight"]["speedup"]["median"]
    if all(map(find_spec, ("dvc", "mlflow"))):
        from speed import orchestration

        if not only or "bookkeeping" in only:
            results["bookkeeping"] = {
                preset: orchestration.bookkeeping_share(
                    scratch / preset, preset, data, _SECONDS_OF_BOOKKEEPING
                )
                for preset, data in (("scenes", None), ("small", coco))
            }
        if not only or "idle_repro" in only:
            results["idle_repro"] = orchestration.idle_repro(scratch / "idle", rounds)
        if not only or "start_up" in only:
            results["start_up"] = orchestration.start_up(scratch / "start", rounds)
        if not only or "parallel_sweep" in only:
            results["parallel_sweep"] = orchestration.parallel_sweep(scratch)


def summary(results: dict[str, Any]) -> str:
    def shown(item: dict[str, float], form: str) -> str:
        return f"{item['median']:{form}} ({item['lowest']:{form}} to {item['highest']:{form}})"

    rows = [["measure", "side", "images/s", "times the baseline", "peak GiB"]]
    for name, raced in results["races"].items():
        for side, value in raced.items():
            peak = f"{value['peak_bytes'] / 2**30:.2f}"
            rows.append([name, side, shown(value, ".4g"), shown(value["speedup"], ".2f"), peak])
    lines = [results["hardware"], "", table(rows), ""]
    for preset, shares in results.get("bookkeeping", {}).items():
        parts = ", ".join(f"{name} {share:.2%}" for name, share in shares.items())
        lines.append(f"Tracking and checkpoints in {preset}, of training time: {parts}")
    if idle := results.get("idle_repro"):
        lines.append(f"An idle dvc repro takes {shown(idle['ratio'], '.2f')} times dvc status")
    for name, value in results.get("start_up", {}).items():
        lines.append(f"capsight run, {name}: {shown(value, '.1f')} s")
    if sweep := results.get("parallel_sweep"):
        serial, parallel = sweep["seconds"].values()
        lines.append(
            f"Eight trials: {serial:.0f} s, and {parallel:.0f} s with --jobs 2, a ratio of "
            f"{sweep['ratio']:.2f}; {sweep['equal_models']} models are equal"
        )
    if "training_lower_precision" not in results["races"]:
        lines.append("Not measured: lower precision, which needs hardware where it is native")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path, help="a folder in COCO 2017's layout; 50 images will do")
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not (arguments.coco / "annotations/captions_train2017.json").is_file():
        parser.error(f"{arguments.coco} has no annotations/captions_train2017.json. Give COCO=DIR.")
    machine = f"{choose_hardware()}; {platform.machine()}; torch {torch.__version__}"
    results: dict[str, Any] = {"hardware": machine, "speedup": {}, "races": {}}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            measure(
                results, arguments.coco.resolve(), Path(scratch), arguments.only, arguments.rounds
            )
        finally:
            arguments.out.write_text(json.dumps(results, indent=2) + "\n")
            print(summary(results))


if __name__ == "__main__":
    main()
