"""What training more than the adapters gains: the recipes of a budget, and augmented views.

python benchmarks/dearer_recipes.py DATA OUT BUDGET [--views]

DATA is one captioned dataset. Each model is paired with the frozen one on the test split.
"""

import argparse
import csv
import json
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
from torchvision.transforms import v2

import capsight
from capsight.config.loading import load_config
from capsight.config.sections.tasks import RetrievalTask
from capsight.data.shards import Shards
from capsight.evaluation.context import TaskData
from capsight.evaluation.evaluator import Evaluator
from capsight.evaluation.factory import build_task
from capsight.evaluation.metrics.paired import paired_difference
from capsight.inference.bundle import Bundle
from capsight.pipeline.contexts import workspace_context
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.process import claim_process
from commands import run, set_flags

_VIEWS = 3


def with_views(root: Path, out: Path) -> Path:
    """A model of the same data, with augmented copies beside each training image."""
    torch.manual_seed(0)
    augment = v2.Compose([v2.RandomResizedCrop(224, scale=(0.5, 1)), v2.RandomHorizontalFlip()])
    (data := out / "data").mkdir(parents=True)
    rows = [["image", "caption", "split", "query"]]
    for split in ("train", "val"):
        shards = Shards(root / "artifacts/prepared", split)
        queries = shards.column_queries()
        for row in range(len(shards)):
            names = [
                f"{split}{row}-{view}.jpg" for view in range(_VIEWS if split == "train" else 1)
            ]
            (data / names[0]).write_bytes(shards.value(row, "image"))
            for name in names[1:]:
                augment(shards.image(row)).save(data / name, quality=95)
            query = "|".join(queries[row]) if queries else ""
            captions = shards.value(row, "captions")
            rows += [[name, text, split, query] for name in names for text in captions]
    with (data / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    settings = {"data.test_split": False, "data.find_similar": False, "data.keep_copies": True}
    settings |= {"train.epochs": 14 / _VIEWS, "train.checks.every_epochs": 2 / _VIEWS}
    settings |= {"optimizer.schedule.warmup_epochs": 1 / _VIEWS}
    run("capsight", "init", out / "views", "--data", data, *set_flags(settings))
    run("dvc", "repro", "pretrain", cwd=out / "views")
    return out / "views/artifacts/model"


def show_paired(root: Path, models: dict[str, Path]) -> None:
    context = workspace_context(WorkspacePaths(root), load_config(root / "params.yaml"), print)
    settings, first = RetrievalTask(short_queries=True), None
    groups = TaskData(settings, context).groups
    for name, folder in models.items():
        found = Evaluator({"": build_task(settings, context)}).evaluate(Bundle.load(folder))[""]
        first = first or found
        line = f"{name}: short_map {found['short_map']:.3f}"
        for key in ("mean_recall", "ndcg10"):
            gains = np.asarray(found[key].scores) - np.asarray(first[key].scores)
            gain = paired_difference(gains, found[key].weights, groups)
            line += (
                f"; {key} {found[key]:.3f}, {gain.mean:+.3f} ({gain.low:.3f} to {gain.high:.3f})"
            )
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "out"):
        parser.add_argument(name, type=lambda item: Path(item).resolve())
    parser.add_argument("budget")
    parser.add_argument("--views", action="store_true")
    options = parser.parse_args()
    claim_process()
    if not (root := options.out / "search").exists():
        run("capsight", "init", root, "--data", options.data)
    started = time.perf_counter()
    chosen = json.loads(run("capsight", "run", "--budget", options.budget, "--json", cwd=root))
    print(f"version {chosen['version']} after {time.perf_counter() - started:.0f} s", flush=True)
    with chdir(root):
        workspace = capsight.Workspace()
        addresses = dict.fromkeys(each.model for each in workspace.runs() if each.model)
        models = {address: workspace.identify(address).folder for address in addresses}
        if options.views:
            models["augmented views"] = with_views(root, options.out)
        show_paired(root, models)


if __name__ == "__main__":
    main()
