import hashlib
import shutil
import threading
from collections import Counter
from http.server import SimpleHTTPRequestHandler
from itertools import accumulate

import numpy as np
import pytest
import torch

from attempts import Run
from capsight.config.schema import TrainConfig
from capsight.data.sampler import ExampleStream
from capsight.data.streaming import store as storing
from capsight.data.streaming.cache import ShardCache
from capsight.data.streaming.order import StreamingOrder
from capsight.data.streaming.shards import Catalog, StreamedShards
from capsight.data.streaming.store import Store
from capsight.errors import CapsightError, ResourceError, TransientError
from capsight.training.distributed.world import World
from capsight.training.loading.batches import TrainingBatches
from capsight.training.loading.data_loader import prefetch
from capsight.training.remote_checkpoints import RemoteCheckpoints
from support import Corpus, serving, tiny_config

STREAMING = {"train.streaming": {"enabled": True, "lanes": 2, "window": 2}, "train.batch_size": 8}
SHARDS, STEPS_AN_EPOCH = 24, 6


def order_of(sizes, batch_size, **streaming):
    train = TrainConfig(batch_size=batch_size, streaming=streaming)
    return StreamingOrder([0, *accumulate(sizes)], train)


@pytest.mark.parametrize("seed", range(40))
def test_every_sample_comes_once_an_epoch_from_a_shard_that_was_announced(seed):
    random = np.random.default_rng(seed)
    sizes, batch = (
        random.integers(1, 9, random.integers(1, 20)).tolist(),
        int(random.integers(2, 14)),
    )
    settings = {"lanes": int(random.integers(1, batch + 1)), "window": int(random.integers(1, 6))}
    order, total = order_of(sizes, batch, **settings), sum(sizes)
    shard_of = np.repeat(np.arange(len(sizes)), sizes)
    rows = [order.row(position) for position in range(3 * total)]
    assert np.sort(np.reshape(rows, (3, total))).tolist() == [list(range(total))] * 3
    fresh = order_of(sizes, batch, **settings)
    for position in random.permutation(3 * total).tolist():
        (window,) = fresh.windows([position])
        assert fresh.row(position) == rows[position]
        assert shard_of[rows[position]] in (shards := fresh.shards([window]))
        assert len(shards) <= settings["window"]
        assert len(fresh.shards([fresh.following(window)])) <= settings["window"]


def test_a_lane_keeps_to_its_own_shards_and_mixes_a_window_of_them():
    order = order_of([100] * 64, 16, lanes=4, window=8)
    shards = np.reshape([order.row(position) // 100 for position in range(2 * 6400)], (2, -1, 4, 4))
    by_lane = [set(shards[0, :, lane].flat) for lane in range(4)]
    assert list(map(len, by_lane)) == [16] * 4
    assert len(set(shards[0, :20, 0].flat)) == 8
    assert set(shards[1, :, 0].flat) != by_lane[0]


def test_each_window_of_data_that_is_sorted_by_class_is_balanced():
    order = order_of([4] * 400, 16, lanes=2, window=40)
    classes = np.reshape([order.row(position) // 160 for position in range(3200)], (10, 20, 2, 8))
    for window in classes.swapaxes(1, 2).reshape(20, 160):
        assert np.bincount(window).tolist() == [16] * 10


def test_the_order_never_changes():
    order = order_of([3, 2, 4, 3], 4, lanes=2, window=2)
    assert [order.row(position) for position in range(14)] == [
        11,
        10,
        1,
        2,
        9,
        4,
        6,
        7,
        3,
        5,
        0,
        8,
        4,
        3,
    ]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Corpus.in_shards_of(2, tmp_path_factory.mktemp("sharded"))


class Host:
    """It has the manifests alone, and a server of which each shard can be made to misbehave."""

    def __init__(self, corpus, folder):
        self.corpus, self.folder, self.fetches, self.faults = corpus, folder, Counter(), []
        self.released, digests = threading.Event(), {}
        for name in ("prepared", "tokens"):
            (folder / name).mkdir()
            shutil.copy(corpus.folder / name / "manifest.json", folder / name)
            files = (corpus.folder / name).iterdir()
            digests[name] = {
                file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in files
            }
        self.catalog = Catalog(digests, by_content=False)
        self.largest = max(path.stat().st_size for path in corpus.folder.glob("prepared/train-*"))

    def handler(host):
        class Handler(SimpleHTTPRequestHandler):
            def do_GET(self):
                content = (host.corpus.folder / self.path[1:]).read_bytes()
                host.fetches[self.path] += 1
                fault = (
                    host.faults.pop(0)
                    if host.faults and "prepared/train-00007" in self.path
                    else ""
                )
                self.send_response({"missing": 404}.get(fault, 200))
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                if fault == "stall":
                    host.released.wait(20)
                spoilt = {"": content, "corrupt": content[:-900] + b"x" + content[-899:]}
                self.wfile.write(spoilt.get(fault, content[:100]))

            def log_message(self, *_):
                pass

        return Handler

    def batches(self, steps, world=(0, 1), workers=0, shards_cached=100, is_local=False):
        config = tiny_config(STREAMING)
        cache = ShardCache(
            Store.at(self.url, 0.3), self.folder / "cache", shards_cached * self.largest
        )
        shards = (
            StreamedShards(self.folder / item, "train", self.catalog, cache)
            for item in ("prepared", "tokens")
        )
        stream = (
            self.corpus.stream(config)
            if is_local
            else ExampleStream(*shards, config.images, config.train)
        )
        source = TrainingBatches(self.corpus.bundle(config), stream, config.train, World(*world))
        for (batch,) in prefetch(source, steps, workers, torch.device("cpu")):
            yield (
                batch.rows,
                batch.inputs.values.sum((1, 2, 3)).tolist(),
                batch.targets.labels[0].tolist(),
            )

    def cached_bytes(self):
        return sum(
            path.stat().st_size
            for path in self.folder.glob("cache/capsight-shards/*")
            if "." not in path.name and path.exists()
        )


@pytest.fixture
def host(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(storing, "FIRST_PAUSE", 0)
    host = Host(corpus, tmp_path)
    with serving(host.handler()) as host.url:
        yield host
        host.released.set()


def test_ranks_workers_and_a_late_start_get_the_batches_that_local_shards_give(host):
    expected = list(host.batches(range(9), is_local=True))
    assert list(host.batches(range(9), workers=2)) == expected
    assert (len(host.fetches), set(host.fetches.values())) == (2 * SHARDS, {1})
    shares = [list(host.batches(range(5, 9), world=(rank, 3))) for rank in range(3)]
    for whole, *found in zip(expected[5:], *shares, strict=True):
        assert (
            tuple([item for part in parts for item in part] for parts in zip(*found, strict=True))
            == whole
        )


def test_a_host_fetches_only_its_own_lanes_shards(host):
    rows = [row for value, _, _ in host.batches(range(STEPS_AN_EPOCH - 1), (1, 2)) for row in value]
    theirs = [
        row
        for value, _, _ in host.batches(range(STEPS_AN_EPOCH), (0, 2), is_local=True)
        for row in value
    ]
    fetched = {int(name[-11:-6]) for name in list(host.fetches)}
    assert {row // 2 for row in rows} <= fetched
    assert not fetched & {row // 2 for row in theirs}


def test_the_cache_keeps_to_its_size(host):
    expected = host.batches(range(14), is_local=True)
    for batch in host.batches(range(14), shards_cached=14):
        assert batch == next(expected)
        assert host.cached_bytes() <= 14 * host.largest
    assert max(host.fetches.values()) > 1


def test_a_cache_that_is_too_small_is_named(host):
    with pytest.raises(ResourceError, match=r"Raise runtime.streaming.cache_gb"):
        list(host.batches(range(6), shards_cached=2))


def test_a_fetch_that_fails_stalls_or_is_corrupt_is_retried(host):
    host.faults = ["cut", "stall", "corrupt"]
    assert list(host.batches(range(6))) == list(host.batches(range(6), is_local=True))
    assert host.fetches["/prepared/train-00007.arrow"] == 4


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut", "could not be transferred in 5 tries: the connection broke off"),
        ("stall", "could not be transferred in 5 tries: nothing came for 0.3 s"),
        ("corrupt", "did not match its digest in 5 tries"),
        ("missing", "does not exist"),
    ],
)
def test_a_lasting_fault_names_the_shard_and_skips_no_sample(host, fault, message):
    host.faults, seen = [fault] * 99, []
    with pytest.raises(CapsightError, match=rf"prepared/train-00007.arrow {message}") as caught:
        seen.extend(host.batches(range(6)))
    assert isinstance(caught.value, TransientError) == (fault in ("cut", "stall"))
    host.faults = []
    assert [*seen, *host.batches(range(len(seen), 6))] == list(
        host.batches(range(6), is_local=True)
    )


def test_a_damaged_file_in_the_cache_is_fetched_again(host):
    expected = list(host.batches(range(1)))
    for path in host.folder.glob("cache/capsight-shards/" + "?" * 32):
        path.write_bytes(bytes(100))
    assert list(host.batches(range(1))) == expected


def test_a_run_goes_on_from_the_newest_sound_checkpoint_behind_a_url(corpus, tmp_path):
    uploading = {"runtime.resume.url": (tmp_path / "bucket").as_uri(), "runtime.resume.keep": 2}
    whole, moved = (Run.on(corpus, tmp_path, name, STREAMING) for name in ("whole", "moved"))
    whole.attempt()
    moved.crash("step 12/", uploading)
    there = tmp_path / "bucket/checkpoints/moved"
    assert sorted(path.name for path in there.iterdir()) == ["step-000000006", "step-000000009"]
    shutil.rmtree(moved.state.checkpoints)
    (there / "step-000000009/weights.safetensors").write_bytes(b"damaged")
    said = moved.attempt(uploading)
    assert "step-000000009/weights.safetensors did not match its digest" in said
    assert "Resuming from step 6," in said
    torch.testing.assert_close(moved.tensors(), whole.tensors(), rtol=0, atol=0)
    RemoteCheckpoints(Store.at(str(there), 1), tmp_path, 2).clear()
    assert not there.exists()
