"""How preparing and loading grow with a dataset. Linux only, for its memory figures.

python benchmarks/scale.py SCRATCH_FOLDER
"""

import argparse
import io
import json
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from capsight.utils.subprocesses import tool_environment

SIDE, IMAGES_PER_FOLDER, WORDS, BATCH_SIZE, WORKERS = 32, 10_000, 20_000, 256, 2
SETTINGS = (
    f"images.resolution={SIDE}",
    "images.train_transforms=[random_resized_crop, horizontal_flip, normalize]",
    f"train.batch_size={BATCH_SIZE}",
    f"train.micro_batch_size={BATCH_SIZE}",
)


def samples(count: int) -> Iterator[tuple[str, bytes, str]]:
    """Names, JPEGs that all differ in their bytes, and captions with Zipf-distributed words."""
    random = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = ["".join(random.choice(letters, random.integers(2, 10))) for _ in range(WORDS)]
    pictures = []
    for _ in range(1000):
        blocks, encoded = random.integers(0, 256, (4, 4, 3), np.uint8), io.BytesIO()
        Image.fromarray(blocks).resize((SIDE, SIDE)).save(encoded, "JPEG")
        pictures.append(encoded.getvalue())
    for number in range(count):
        caption = " ".join(words[i % WORDS] for i in random.zipf(1.2, random.integers(6, 18)))
        name = f"{number // IMAGES_PER_FOLDER:03}/{number:07}"
        yield name, pictures[number % 1000] + number.to_bytes(4), caption


def write_dataset(folder: Path, format: str, count: int) -> Path:
    folder.mkdir(parents=True)
    if format == "webdataset":
        remaining = samples(count)
        for part in range(count // IMAGES_PER_FOLDER):
            with tarfile.open(folder / f"part-{part:03}.tar", "w") as archive:
                for _, (name, image, caption) in zip(
                    range(IMAGES_PER_FOLDER), remaining, strict=False
                ):
                    for suffix, content in (("jpg", image), ("txt", caption.encode())):
                        member = tarfile.TarInfo(f"{name}.{suffix}")
                        member.size = len(content)
                        archive.addfile(member, io.BytesIO(content))
        return folder
    images, notes = [], []
    for number, (name, image, caption) in enumerate(samples(count)):
        path = folder / "images" / f"{name}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image)
        images.append({"id": number, "file_name": f"{name}.jpg"})
        notes.append({"id": number, "image_id": number, "caption": caption})
    (folder / "captions.json").write_text(json.dumps({"images": images, "annotations": notes}))
    return folder


def private_mib(process: psutil.Process) -> float:
    """Resident memory that no file backs: mapped shards are the kernel's to drop."""
    with suppress(psutil.NoSuchProcess):
        memory = process.memory_info()
        return (memory.rss - memory.shared) / 2**20
    return 0


def run_stage(root: Path, name: str) -> dict[str, float]:
    started, peak = time.perf_counter(), 0.0
    command = ["capsight", "stage", name]
    with subprocess.Popen(command, cwd=root, env=tool_environment()) as stage:
        while stage.poll() is None:
            with suppress(psutil.NoSuchProcess):
                main = psutil.Process(stage.pid)
                peak = max(peak, sum(map(private_mib, [main, *main.children(recursive=True)])))
            time.sleep(0.2)
    if stage.returncode:
        sys.exit(f"{name} failed")
    return {f"{name}_seconds": time.perf_counter() - started, f"{name}_peak_mib": peak}


def run_epoch(root: Path) -> dict[str, float]:
    import torch

    from capsight.config.loading import load_config
    from capsight.data.sampler import ExampleStream
    from capsight.data.shards import Shards
    from capsight.inference.bundle import Bundle
    from capsight.pipeline.paths import WorkspacePaths
    from capsight.training.loading.batches import TrainingBatches
    from capsight.training.loading.data_loader import prefetch

    config = load_config(root / WorkspacePaths.params)
    bundle = Bundle.blank(config, 2000)
    started = time.perf_counter()
    images, tokens = (
        Shards(root / path, "train") for path in (WorkspacePaths.prepared, WorkspacePaths.tokens)
    )
    build = TrainingBatches(
        bundle, ExampleStream(images, tokens, config.images, config.train), config.train
    )
    steps, visits, figures = len(images) // BATCH_SIZE, np.zeros(len(images), int), {}
    for step, batch in enumerate(prefetch(build, range(steps), WORKERS, torch.device("cpu"))):
        np.add.at(visits, batch[0].rows, 1)
        if step == 0:
            figures["first_batch_seconds"] = time.perf_counter() - started
        for percent in (10, 50, 95):
            if step == steps * percent // 100:
                workers = psutil.Process().children()
                figures[f"worker_mib_at_{percent}%"] = max(map(private_mib, workers))
    if visits.sum() != steps * BATCH_SIZE or visits.max() != 1:
        sys.exit("The epoch repeated an image")
    return figures | {"images_per_second": visits.sum() / (time.perf_counter() - started)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="a new folder, with 10 GiB free")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", default=["coco", "webdataset"])
    arguments = parser.parse_args()
    for format in arguments.formats:
        for count in arguments.sizes:
            folder = arguments.scratch.resolve() / f"{format}-{count}"
            data, root = write_dataset(folder / "data", format, count), folder / "workspace"
            flags = [part for setting in SETTINGS for part in ("--set", setting)]
            command = [
                "capsight",
                "init",
                str(root),
                "--preset",
                "small",
                "--data",
                str(data),
                *flags,
            ]
            subprocess.run(command, env=tool_environment(), stdout=sys.stderr, check=True)
            figures = run_stage(root, "prepare")
            # What follows reads shards, which are the same whatever the source was.
            if format == arguments.formats[0]:
                figures |= run_stage(root, "vocabulary") | run_stage(root, "tokenize")
                figures |= run_epoch(root)
            rounded = {name: round(float(value), 2) for name, value in figures.items()}
            print(json.dumps({"format": format, "samples": count, **rounded}), flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
