"""`capsight serve` on 100,000 rows: bursts of noisy shots of the grocery photographs."""

import csv
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq
import requests

from after_promotion.indexing import nearest
from capsight.api.session import Session
from capsight.data.records import RECORDS, write_records
from capsight.inference.predictor import Predictor
from capsight.inference.sample_texts import SHORT_TEXTS
from capsight.search.index import LOCK, IndexStore
from capsight.search.index_reader import Index
from capsight.utils.subprocesses import stop_with_descendants, tool_environment
from capsight.utils.vectors import unit

NAME = "google/siglip2-base-patch16-224"
_ROWS, _NOISE, _CLIENTS, _REQUESTS = 100_000, 0.2, 16, 10_000
_LOOKS = ("fresh", "cheap", "ripe", "large", "small", "a box of", "a pile of", "a shelf with")
_PLACES = ("", "on sale", "in a hand", "in a crate", "up close", "in a shop", "by a sign")


def _write_index(data: Path, scratch: Path, predictor: Predictor, digest: str) -> list[str]:
    """Returns distinct queries."""
    with (data / "grocery/products.csv").open(encoding="utf-8") as file:
        table = {row["image"]: row for row in csv.DictReader(file)}
    Session(None).predict(f"hf:{NAME}", data / "grocery", scratch / "rows")
    real, random = pq.read_table(scratch / "rows"), np.random.default_rng(0)
    places = np.arange(_ROWS) % len(real)
    shots = np.stack(real["embedding"].to_numpy())[places]
    vectors = unit(shots + _NOISE * unit(random.standard_normal(shots.shape, np.float32)))
    np.save(scratch / "vectors.npy", vectors)
    (folder := scratch / "index").mkdir()
    (folder / LOCK).touch()
    store, rows = (
        IndexStore(folder, digest, vectors.shape[1]),
        [table[n] for n in real["image"].to_pylist()],
    )
    store.add(
        [
            {
                "image": str(n),
                "stamp": f"|{n}",
                "embedding": row,
                "thumbnail": random.bytes(3072),
            }
            for n, row in enumerate(vectors)
        ]
    )
    cells = [
        json.dumps({key: row[key] for key in ("caption", "kind", "department")}) for row in rows
    ]
    write_records(
        folder / RECORDS,
        lambda: (
            {"image": str(n), "id": f"P{n}", "columns": cells[at]} for n, at in enumerate(places)
        ),
    )
    facts = {"model": NAME, "source": str(scratch), "root": str(scratch)}
    store.finish(facts, print, lambda: predictor.embed_texts(SHORT_TEXTS).numpy())
    names = sorted({row[column].lower() for row in rows for column in ("caption", "kind")})
    return random.permutation(
        [" ".join(words) for words in product(_LOOKS, names, _PLACES)]
    ).tolist()


@contextmanager
def _server(*command: str | Path) -> Iterator[tuple[Callable[..., float], psutil.Process]]:
    """Yields a function that times one search."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen([*command, str(port)], env=tool_environment())
    url, session = f"http://127.0.0.1:{port}", requests.Session()
    session.trust_env = False
    session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=_CLIENTS))

    def search(text: str, **more: Any) -> float:
        started = time.perf_counter()
        session.post(f"{url}/search", json={"text": text, **more}).raise_for_status()
        return time.perf_counter() - started

    try:
        while process.poll() is None:
            with suppress(requests.ConnectionError):
                if session.get(f"{url}/readyz").ok:
                    break
            time.sleep(0.5)
        search("warm up")
        yield search, psutil.Process(process.pid)
    finally:
        stop_with_descendants(process)


def _rate(search: Callable[[str], float], texts: Sequence[str]) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(_CLIENTS) as pool:
        list(pool.map(search, texts))
    return len(texts) / (time.perf_counter() - started)


def measure(data: Path, scratch: Path) -> dict[str, Any]:
    predictor = Predictor((model := Session(None).identify(f"hf:{NAME}")).bundle, "cpu")
    texts = _write_index(data, scratch, predictor, model.digest)

    def bare(text: str) -> float:
        started = time.perf_counter()
        predictor.embed_texts(text)
        return time.perf_counter() - started

    def milliseconds(timed: Callable[[str], float], some: Sequence[str]) -> float:
        return 1000 * statistics.median(map(timed, some))

    found: dict[str, Any] = {"ms, bare text tower": milliseconds(bare, texts[:100])}
    index = Index(scratch / "index", model.digest)
    index.load_vectors()
    pairs = (
        [nearest(index, query, "texts", exact) for exact in (False, True)]
        for query in predictor.embed_texts(texts[:100]).numpy()
    )
    found["share of the exact ten"] = statistics.mean(len(a & b) / 10 for a, b in pairs)
    plain = Path(__file__).with_name("plain_service.py")
    with _server(sys.executable, "-P", plain, NAME, scratch / "vectors.npy") as (search, _):
        found["ms, plain"] = milliseconds(search, texts[:20])
        found["queries/s, plain"] = _rate(search, texts[:96])
    command = ("capsight", "serve", f"hf:{NAME}", "--index", scratch / "index", "--port")
    with _server(*command) as (search, process):
        found["ms"] = milliseconds(search, texts[:100])
        found["ms, repeated"] = milliseconds(search, texts[:100])
        found["ms, filtered"] = milliseconds(
            lambda t: search(t, where={"kind": "Milk"}), texts[100:150]
        )
        found["queries/s"] = _rate(search, texts[150:650])
        found["MB after each 2,000 requests"] = sizes = []
        for part in np.array_split(np.resize(texts[:1000], _REQUESTS), 5):
            _rate(search, part.tolist())
            sizes.append(process.memory_info().rss // 10**6)
    return found
