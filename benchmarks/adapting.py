"""The presets that start from published weights: their scores, and their time against plain passes.

python benchmarks/adapting.py DATA OUT [PART...]
"""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import plain_towers
from capsight.config.loading import load_config
from capsight.models.towers import NO_TOWERS
from capsight.utils.files import read_json, write_json
from commands import preset_flags, run, set_flags

Result = dict[str, Any]
# Training on all training images, as the plain fine-tune does, and with no pass but the towers'.
AS_MEASURED = set_flags({"data.test_split": False, "data.find_similar": False})


def workspace(root: Path, preset: str, data: Path, *flags: str | Path) -> Path:
    if not root.exists():
        run("capsight", "init", root, *preset_flags(preset), "--data", data, *flags, *AS_MEASURED)
    return root


def timed_run(root: Path, settings: dict[str, Any] | None = None) -> Result:
    started = time.perf_counter()
    found = json.loads(run("capsight", "run", "--json", *set_flags(settings or {}), cwd=root))
    return {"seconds": time.perf_counter() - started} | {
        key: found[key] for key in ("version", "pretrain", "evaluate")
    }


def from_nothing(preset: str, dataset: str, options: argparse.Namespace) -> Result:
    """With the weights downloaded, and no other cache."""
    shutil.rmtree(options.out / preset, ignore_errors=True)
    root = workspace(options.out / preset, preset, options.data / dataset)
    NO_TOWERS.completed(model := load_config(root / "params.yaml").model)
    result = timed_run(root)
    text_tower = {"own": None, "paired": model.backbone.name}.get(
        name := model.contrastive.text_tower.name, name
    )
    one_pass = plain_towers.pass_seconds(
        root / "artifacts/prepared", model.backbone.name, text_tower, options.sample
    )
    return result | {"pass_seconds": one_pass}


def second_trial(options: argparse.Namespace) -> Result:
    return timed_run(options.out / "search", {"optimizer.lr": 0.002})


def general_knowledge(options: argparse.Namespace) -> Result:
    task = {"kind": "zero_shot", "data": str(options.data / "cifar10.tar.gz"), "step_limit": 16}
    return timed_run(
        options.out / "search", {"evaluate.cifar10": task | {"general_knowledge": True}}
    )


def adapt(options: argparse.Namespace) -> Result:
    classes = options.data / "ucm_classes.csv"
    root = workspace(options.out / "adapt", "adapt", options.data / "ucm", "--probe", classes)
    return {str(seed): timed_run(root, {"train.seed": seed}) for seed in options.seeds}


def finetune(options: argparse.Namespace) -> Result:
    curve = []
    prepared = options.out / "search/artifacts/prepared"
    for point in plain_towers.finetune(options.finetuned, prepared, options.epochs):
        print({key: point[key] for key in ("epoch", "seconds", "mean_recall")}, flush=True)
        curve.append(point)
    return {"curve": curve}


PARTS: dict[str, Callable[[argparse.Namespace], Result]] = {
    "search": partial(from_nothing, "search", "ucm"),
    "second_trial": second_trial,
    "search_small": partial(from_nothing, "search_small", "flickr8k"),
    "caption": partial(from_nothing, "caption", "flickr8k"),
    "adapt": adapt,
    "general_knowledge": general_knowledge,
    "finetune": finetune,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "out"):
        parser.add_argument(name, type=lambda item: Path(item).resolve())
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--sample", type=int, default=256, help="images that a pass is timed on")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of adapt")
    parser.add_argument("--epochs", type=float, default=5, help="of the plain fine-tune")
    parser.add_argument("--finetuned", default="google/siglip2-base-patch16-224")
    options = parser.parse_args()
    results = options.out / "results.json"
    for part in options.parts or PARTS:
        found = PARTS[part](options)
        write_json(results, (read_json(results) if results.exists() else {}) | {part: found})


if __name__ == "__main__":
    main()
