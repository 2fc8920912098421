"""One loader worker on generated manifests."""

import hashlib
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import psutil
import pyarrow as pa
import torch

from capsight.config.loading import config_from_presets
from capsight.data.sampler import ExampleStream
from capsight.data.shards import Shards
from capsight.data.streaming.cache import RemoteFile, ShardCache
from capsight.data.streaming.shards import Catalog, StreamedShards
from capsight.data.streaming.store import Store
from capsight.inference.bundle import Bundle
from capsight.training.loading.batches import TrainingBatches
from capsight.utils.files import read_json, write_json
from capsight.utils.parallel import in_processes
from speed.corpus import Corpus
from speed.racing import spread

BATCH, ROUNDS = 64, 3
KINDS = ("prepared", "tokens")


def write_dataset(
    corpus: Corpus, images: str, folder: Path, url: str, files: int, shards: int, rows: int
) -> None:
    """COCO's photographs over and over. The manifest's shards take turns at being those files."""
    random, digests, system = np.random.default_rng(0), {}, fsspec.url_to_fs(url)[0]
    count = len(Shards(corpus.folder / images, "train"))
    picks, names = (
        random.integers(count, size=(files, rows)),
        [f"train-{n:05}.arrow" for n in range(shards)],
    )
    for kind, source in zip(KINDS, (images, "tokens"), strict=True):
        (folder / kind).mkdir(parents=True)
        original, md5s = pa.ipc.open_file(corpus.folder / source / names[0]).get_batch(0), []
        for name, value in zip(names, picks, strict=False):
            with pa.ipc.new_file(path := str(folder / kind / name), original.schema) as writer:
                writer.write_batch(original.take(value))
            md5s.append(md5 := hashlib.md5(Path(path).read_bytes()).hexdigest())
            system.put_file(path, f"{url}/files/md5/{md5[:2]}/{md5[2:]}")
        digests[kind] = {name: md5s[number % files] for number, name in enumerate(names)}
        listed = [{"file": name, "rows": rows} for name in names]
        write_json(
            folder / kind / "manifest.json", {"format_version": 1, "splits": {"train": listed}}
        )
    write_json(folder / "digests.json", digests)


class Aliases(Catalog):
    """The cache would fetch equal shards only once, so each gets a key of its own."""

    def file(self, folder: str, name: str) -> RemoteFile:
        found = _Alias(*super().file(folder, name))
        found.key = RemoteFile(f"{folder}/{name}", found.md5).key
        return found


class _Alias(RemoteFile):
    key = ""


def load(
    corpus: Corpus, url: str | None, window: int, cache_bytes: int, job: tuple[Path, range]
) -> dict[str, float]:
    """One worker's part, in a new process with an empty cache."""
    (folder, steps), tiny = job, {"model.head": {"width": 64, "heads": 2, "feedforward": 64}}
    order = {
        "batch_size": BATCH,
        "micro_batch_size": BATCH,
        "streaming": {"enabled": True, "window": window},
    }
    config = config_from_presets(
        [], tiny, {"model.backbone.name": "narrow_resnet8", "train": order}
    )
    torch.set_num_threads(1)
    bundle = Bundle.untrained(config, corpus.tokenizer())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        started, opened = time.perf_counter(), partial(Shards, split="train")
        if url:
            catalog = Aliases(read_json(folder / "digests.json"), by_content=True)
            cache = ShardCache(Store.at(url, 60), Path(scratch), cache_bytes)
            opened = partial(StreamedShards, split="train", catalog=catalog, cache=cache)
        stream = ExampleStream(
            *(opened(folder / kind) for kind in KINDS), config.images, config.train
        )
        source, worked = TrainingBatches(bundle, stream, config.train), time.process_time()
        source(steps[0])
        first, worked = time.perf_counter(), time.process_time() - worked
        for step in steps[1:]:
            source(step)
        return {
            "first_batch_seconds": first - started,
            "images_per_second": BATCH * len(steps[1:]) / (time.perf_counter() - first),
            "first_batch_core_seconds": worked,
            # Mapped shards are the page cache's, and all workers share them.
            "private_mb": ((memory := psutil.Process().memory_info()).rss - memory.shared) / 1e6,
            "resident_mb": memory.rss / 1e6,
        }


def at_scale(corpus: Corpus, url: str) -> dict[str, Any]:
    """With the default window, and shards of 1,024 images of 256 pixels."""
    found = {}
    for samples in (10**6, 10**8):
        folder = corpus.folder / str(samples)
        write_dataset(corpus, "shrunk", folder, url, 4, samples // 1024, 1024)
        for name, step in (("start", 0), ("late in an epoch", int(0.9 * samples / BATCH))):
            (value,) = in_processes(
                partial(load, corpus, url, 32, 10**10), [(folder, range(step, step + 40))], 1
            )
            found[f"{samples:,} samples, {name}"] = value
    return found


def against_disk(corpus: Corpus, url: str, fetched: Any) -> dict[str, Any]:
    """An epoch of 200 shards of 32 full-size images, with a cache of a tenth."""
    write_dataset(corpus, "whole", folder := corpus.folder / "epoch", url, 200, 200, 32)
    size = sum(path.stat().st_size for path in folder.glob("*/*.arrow"))
    rates, shares = {"disk": [], "s3": []}, []
    for _ in range(ROUNDS):
        before = fetched.value
        for side, place in (("disk", None), ("s3", url)):
            (value,) = in_processes(
                partial(load, corpus, place, 8, size // 10), [(folder, range(6400 // BATCH))], 1
            )
            rates[side].append(value["images_per_second"])
        shares.append((fetched.value - before) / size)
    ratios = [ours / theirs for ours, theirs in zip(rates["s3"], rates["disk"], strict=True)]
    return {
        **{side: spread(value) for side, value in rates.items()},
        "ratio": spread(ratios),
        "bytes fetched over the data's": spread(shares),
    }
