"""A clustered index of SigLIP's embeddings, in bursts of similar shots, under real queries."""

import csv
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from after_promotion.indexing import nearest
from capsight.config.loading import config_from_presets
from capsight.data.text.tokenizer import train_tokenizer
from capsight.inference.model import Model
from capsight.inference.sample_texts import SHORT_TEXTS
from capsight.search.index import IndexStore
from capsight.search.index_reader import Index
from capsight.training.initial_weights import starting_bundle
from capsight.utils.vectors import unit

_PHOTOGRAPHS, _SHOTS, _NOISE = 2500, 20, 0.2


def measure(data: Path, scratch: Path) -> dict[str, Any]:
    with (data / "grocery/products.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    config = config_from_presets(["search"], {"vocabulary.pad": True})
    tokenizer = train_tokenizer([row["caption"] for row in rows], config.vocabulary)
    model, random = Model(starting_bundle(config, tokenizer), "cpu"), np.random.default_rng(0)
    train, val = (
        [data / "grocery" / row["image"] for row in rows if (row["split"] == "train") == is_train]
        for is_train in (True, False)
    )
    shots = np.repeat(model.embed(train[:_PHOTOGRAPHS]), _SHOTS, axis=0)
    vectors = unit(shots + _NOISE * unit(random.standard_normal(shots.shape, np.float32)))
    store = IndexStore(scratch, "digest", vectors.shape[1])
    store.add([{"image": str(n), "stamp": "", "embedding": row} for n, row in enumerate(vectors)])
    facts = {"model": "SigLIP", "source": "grocery", "root": ""}
    store.finish(facts, print, lambda: model.embed_text(SHORT_TEXTS))
    names = sorted({row[column] for row in rows for column in ("caption", "kind")})
    queries = {"texts": model.embed_text(names), "images": model.embed(val[::3])}
    index, found = Index(scratch, "digest"), {}
    for kind, wanted in queries.items():
        shares, seconds = [], []
        for query in wanted:
            started = time.perf_counter()
            near = nearest(index, query, kind)
            seconds.append(time.perf_counter() - started)
            shares.append(len(near & set(np.argsort(-vectors @ query)[:10])) / 10)
        milliseconds = 1000 * statistics.median(seconds)
        found[kind] = {
            "queries": len(wanted),
            "recall": statistics.mean(shares),
            "ms": milliseconds,
        }
    return found
