"""One table: an untrained, a caption-pretrained, a supervised and an ImageNet backbone.

python benchmarks/baselines.py DATA OUT

DATA holds flickr8k/ and cifar10.tar.gz. Run again, it redoes only what is stale.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from capsight.utils.parallel import usable_cores
from commands import imported_resnet18, run, trained

SHORT_RESNET20 = {
    "images.crop_padding": 2,
    "optimizer.lr": 0.12,
    "optimizer.weight_decay": 5e-4,
    "optimizer.schedule": {"name": "linear", "warmup_epochs": 0.75},
    "train": {"epochs": 7, "batch_size": 64},
    "runtime": {"log_every": 200, "validate_every": 1500},
}


def tasks(data: Path) -> dict[str, dict[str, object]]:
    # 5,120 training images and all 5,000 test images: ResNet-18 at 224 pixels is slow on a CPU.
    cifar = {"data": str(data / "cifar10.tar.gz"), "step_limit": 80}
    probe = {"kind": "linear_probe", "untrained": False, **cifar}
    return {
        "cifar10_probe": probe,
        "cifar10_probe_sgd": probe | {"rates": [0.003, 0.01, 0.03, 0.1, 0.3, 1.0]},
        "cifar10_knn": {"kind": "knn", **cifar},
        "cifar10_low_shot": {"kind": "low_shot", **cifar},
        "flickr8k_retrieval": {"kind": "retrieval", "data": str(data / "flickr8k")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    data, out = arguments.data.resolve(), arguments.out.resolve()
    runs = {
        "captions": ("flickr8k", data / "flickr8k", {"evaluate.cifar10": None}),
        "supervised": ("resnet20", data / "cifar10.tar.gz", SHORT_RESNET20),
    }
    # Side by side, since small models gain little from a second thread.
    threads = max(1, usable_cores() // len(runs))
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(trained, out / "runs" / name, *runs[name], threads) for name in runs]
    for name, job in zip(runs, jobs, strict=True):
        (out / name).unlink(missing_ok=True)
        (out / name).symlink_to(job.result())
    imagenet = imported_resnet18(out / "imagenet").name

    (out / "tasks.yaml").write_text(json.dumps({"evaluate": tasks(data)}, indent=2))
    flags = ("--untrained", "--tasks", "tasks.yaml", "--out", "results", "--cache", "cache")
    print(run("capsight", "evaluate", *runs, imagenet, *flags, cwd=out))


if __name__ == "__main__":
    main()
