"""torch.compile on real captions: graph breaks and recompilations, and what it gains on a CPU.

PYTHONPATH=benchmarks python benchmarks/compiling.py FLICKR8K
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from capsight.config.loading import config_from_presets
from capsight.inference.bundle import Bundle
from capsight.models.hardware import choose_hardware
from capsight.training.trainer import Job, train
from speed import sides
from speed.corpus import Corpus
from speed.racing import race, ratio

STEPS = 200
# Shapes come from the captions and the batch, so a tiny model has the default one's graphs.
TINY = {
    "model": {
        "backbone.name": "narrow_resnet8",
        "head": {"width": 16, "heads": 2, "feedforward": 16},
    },
    "images": {
        "resolution": 16,
        "train_transforms": ["random_resized_crop", "horizontal_flip", "normalize"],
    },
    "train": {"steps": STEPS, "compile": "all", "precision": "fp32"},
}


def count_graphs(corpus: Corpus, settings: dict[str, Any]) -> dict[str, float]:
    config, counters = config_from_presets(["virtex"], TINY, settings), torch._dynamo.utils.counters
    bundle = Bundle.untrained(config, corpus.tokenizer())
    job = Job.of(bundle, corpus.stream(config), config.train, config.optimizer)
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        train(job, config.runtime, choose_hardware("cpu", "fp32"), ())
    layouts = [job.source(step)[0].targets.layout.captions for step in range(20)]
    return {
        "graph breaks": sum(counters["graph_break"].values()),
        "recompilations": counters["stats"]["unique_graphs"] - 2,  # The backbone and the head.
        "filler share": 1
        - sum(layout.is_real.sum().item() for layout in layouts)
        / sum(len(layout.slots) for layout in layouts),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flickr8k", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        (corpus := Corpus(parser.parse_args().flickr8k.resolve(), Path(scratch))).prepare(2000)
        for size, objective in ((32, "bicaptioning"), (128, "bicaptioning"), (32, "masked_lm")):
            settings = {
                "train": {"batch_size": size, "micro_batch_size": size},
                "model.objective": objective,
            }
            print(f"{objective}, {size} images:", count_graphs(corpus, settings), flush=True)
        configs = {
            str(item): config_from_presets(["small"], {"train.compile": item})
            for item in (False, "all")
        }
        raced = race(
            {
                name: partial(sides.our_training, corpus, value, 10)
                for name, value in configs.items()
            },
            5,
        )
        print(json.dumps(raced | {"ratio": ratio(raced["all"], raced["False"])}, indent=2))


if __name__ == "__main__":
    main()
