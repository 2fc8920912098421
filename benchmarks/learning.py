"""Short runs on real images, to see whether VGG and Mask R-CNN learn.

python benchmarks/learning.py {vgg,mask_rcnn} DATA OUT
"""

import argparse
import json
from pathlib import Path

import numpy as np

from capsight.config.sections.data import SourceConfig
from capsight.data.images import open_image
from capsight.data.readers import open_source
from capsight.data.samples import Sample
from commands import imported_resnet18, run, set_flags, trained

OVERFITTED_IMAGES, FEWEST_OBJECTS, MOST_OBJECTS = 4, 2, 6


def vgg(data: Path, out: Path) -> str:
    """The preset as it is but for its length, on the data written as CIFAR's binary files."""
    folder = out / "cifar-10-batches-bin"
    if not folder.exists():
        records: dict[str, list[bytes]] = {"train": [], "test": []}
        for sample in open_source(str(data / "cifar10.tar.gz"), SourceConfig()).records():
            assert isinstance(sample, Sample)
            assert isinstance(sample.image, bytes)
            planes = np.asarray(open_image(sample.image)).transpose(2, 0, 1)
            records[sample.split].append(bytes(sample.labels) + planes.tobytes())
        folder.mkdir(parents=True)
        (folder / "test_batch.bin").write_bytes(b"".join(records["test"]))
        for part in range(5):
            (folder / f"data_batch_{part + 1}.bin").write_bytes(b"".join(records["train"][part::5]))
    trained(out / "vgg", "vgg", folder, {"train.steps": 1500, "data.validation_share": 0.01})
    return (out / "vgg/artifacts/evaluation/test.json").read_text()


def mask_rcnn(data: Path, out: Path) -> str:
    """Trained and scored on the same few images: the first with a handful of objects."""
    dataset = json.loads((data / "coco/annotations/instances_train2017.json").read_text())
    counts = [
        (image, sum(a["image_id"] == image["id"] for a in dataset["annotations"]))
        for image in dataset["images"]
    ]
    images = [i for i, count in counts if FEWEST_OBJECTS <= count <= MOST_OBJECTS][
        :OVERFITTED_IMAGES
    ]
    notes = [a for a in dataset["annotations"] if a["image_id"] in {i["id"] for i in images}]
    (out / "few").mkdir(parents=True, exist_ok=True)
    for split in ("train", "val"):
        few = json.dumps(dataset | {"images": images, "annotations": notes})
        (out / "few" / f"instances_{split}.json").write_text(few)
    task = {
        "kind": "detection",
        "data": str(out / "few"),
        "reading": {"images": str(data / "coco/train2017"), "keep_copies": True},
        **{"shorter_side": 256, "longest_side": 384, "channels": 64, "regions": 64},
        **{"optimizer": "adamw", "lr": 5e-4, "epochs": 75, "batch_size": 1, "warmup_steps": 20},
    }
    flags = ("--out", out / "mask_rcnn", "--cache", out / "cache", "--json")
    model = imported_resnet18(out / "imagenet")
    return run("capsight", "evaluate", model, *set_flags({"evaluate.few": task}), *flags, cwd=out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("vgg", "mask_rcnn"))
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    check = vgg if arguments.model == "vgg" else mask_rcnn
    print(check(arguments.data.resolve(), arguments.out.resolve()))


if __name__ == "__main__":
    main()
