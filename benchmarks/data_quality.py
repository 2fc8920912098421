"""Does the streaming order, or storing smaller images, cost accuracy? A small classifier, by seed.

python benchmarks/data_quality.py DATA     # with cifar10.tar.gz, ucm/ and ucm_classes.csv
"""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from capsight.config.loading import config_from_presets
from capsight.config.sections.data import DataConfig
from capsight.config.sections.tasks import ClassificationTask
from capsight.data.prepare import chunks
from capsight.data.prepare.pipeline import prepare
from capsight.data.readers import open_source
from capsight.data.sampler import ExampleStream
from capsight.data.shards import Shards
from capsight.evaluation.context import EvalContext
from capsight.evaluation.evaluator import Evaluator
from capsight.evaluation.factory import build_task
from capsight.inference.bundle import Bundle
from capsight.models.hardware import choose_hardware
from capsight.training.trainer import Job, train
from capsight.utils.parallel import usable_cores

SEEDS, AERIAL_SEEDS = 5, 10
MODEL = {
    "model": {"objective": "classification", "backbone.name": "narrow_resnet8"},
    "optimizer": {"name": "adamw", "lr": 0.004, "backbone_lr": 0.004, "schedule.warmup_steps": 50},
    "train": {"batch_size": 64, "micro_batch_size": 64, "precision": "fp32"},
    "runtime": {"workers": 0, "device": "cpu"},
}
CIFAR = {
    "train.steps": 1200,
    "images": {"resolution": 32, "train_transforms": ["padded_crop", "normalize"]},
}
# With the default crops and jitter. `init` would choose 128; 55 is to 48 as 256 is to 224.
AERIAL, STORED_SIDES = {"train.steps": 400, "images.resolution": 48}, (None, 128, 55)


def prepared(folder: Path, **settings: Any) -> Path:
    config = DataConfig(**settings)
    source = open_source(config.path, config, True)
    prepare(source, folder, config, lambda _: None, workers=1)
    return folder


def accuracy(trained_on: Path, scored_on: Path, settings: dict[str, Any], seed: int) -> float:
    torch.set_num_threads(1)
    config, images = (
        config_from_presets(["virtex"], MODEL, settings, {"train.seed": seed}),
        Shards(trained_on, "train"),
    )
    bundle, hardware = (
        Bundle.untrained(config, None, images.classes),
        choose_hardware("cpu", "fp32"),
    )
    stream = ExampleStream(images, None, config.images, config.train)
    train(Job.of(bundle, stream, config.train, config.optimizer), config.runtime, hardware, ())
    context = EvalContext(config.runtime, hardware, scored_on / "cache", print)
    task = build_task(ClassificationTask(data=str(scored_on), split="val"), context)
    return Evaluator({"val": task}).evaluate(bundle)["val"]["top1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data.resolve()
    with tempfile.TemporaryDirectory() as name:
        scratch, table = (
            Path(name),
            {"path": str(data / "ucm_classes.csv"), "images": str(data / "ucm")},
        )
        aerial = {
            side: prepared(scratch / str(side), **table, shrink_to=side) for side in STORED_SIDES
        }
        chunks.IMAGES_PER_SHARD = 128  # So that a window is a small part of the data.
        cifar = prepared(scratch / "cifar", path=str(data / "cifar10.tar.gz"))
        labels = [
            {value for (value,) in shard}
            for shard in Shards(cifar, "train").column_by_shard("labels")
        ]
        print(
            f"{sum(len(ids) == 1 for ids in labels)} of CIFAR's {len(labels)} shards hold one class"
        )
        streamed = CIFAR | {"train.streaming.enabled": True}
        # Scored on the full-size images, which is what a served model gets.
        arms = {
            f"aerial, shrink_to {side}": (value, aerial[None], AERIAL, AERIAL_SEEDS)
            for side, value in aerial.items()
        } | {
            "CIFAR, full shuffle": (cifar, cifar, CIFAR, SEEDS),
            "CIFAR, streaming": (cifar, cifar, streamed, SEEDS),
            "CIFAR, a window of 4": (cifar, cifar, streamed | {"train.streaming.window": 4}, 1),
        }
        with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
            runs = {
                arm: [pool.submit(accuracy, *found, seed) for seed in range(seeds)]
                for arm, (*found, seeds) in arms.items()
            }
            found = {arm: [round(run.result(), 4) for run in value] for arm, value in runs.items()}
        print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
