"""The audit and the splits on real data: copies, wrong captions, leaks, time and memory.

python benchmarks/auditing.py DATA OUT [PART...]
"""

import argparse
import csv
import json
import resource
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import capsight
from capsight.config.sections.data import SourceConfig
from capsight.data.audit.doubtful_captions import score_captions
from capsight.data.audit.similar_shots import similar_labels
from capsight.data.prepare.division import divide
from capsight.data.prepare.packed import PackedDataset
from capsight.data.prepare.pipeline import pack_all
from capsight.data.prepare.rows import Rules
from capsight.data.prepare.splits import TEST, TRAIN, SplitPlan
from capsight.data.readers import open_source
from capsight.data.samples import Sample
from capsight.evaluation.similarity import similarity_features
from capsight.inference.feature_cache import FeatureCache
from capsight.models.hardware import choose_hardware
from commands import imported_resnet18, run

Result = dict[str, Any]
Row = dict[str, str]
random = np.random.default_rng(7)


def crop(image: Image.Image, left: float, top: float, right: float, bottom: float) -> Image.Image:
    width, height = image.size
    return image.crop((width * left, height * top, width * (1 - right), height * (1 - bottom)))


EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "resized": lambda image: image.resize([int(random.uniform(0.5, 1.5) * image.width)] * 2),
    "recompressed": lambda image: image,
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(random.uniform(1.1, 1.4)),
    "cropped anywhere": lambda image: crop(image, *(cut := random.random(2) / 10), *(0.1 - cut)),
    "cropped on each side": lambda image: crop(image, 0.1, 0.1, 0.1, 0.1),
}


def rows_of(source: Path) -> list[Row]:
    """A row for each caption."""
    records = open_source(str(source), SourceConfig()).records()
    return [
        {"id": r.record_id, "image": str(r.image), "caption": text, "split": r.split}
        for r in records
        if isinstance(r, Sample)
        for text in r.captions
    ]


def write_table(path: Path, rows: Sequence[Row]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        (table := csv.DictWriter(file, list(rows[0]))).writeheader()
        table.writerows(rows)
    return path


def audit(table: Path, out: Path, *flags: str) -> Result:
    options = ("--json", "--cache", out / "cache", "--out", table.with_suffix(".html"))
    return json.loads(run("capsight", "audit", table, *options, *flags))


def swapped(rows: list[Row], share: float, whole_images: bool) -> tuple[list[Row], set[str]]:
    """So many images get another image's captions, or one of them. Also returns their ids."""
    places: dict[str, list[int]] = {}
    for place, row in enumerate(rows):
        places.setdefault(row["id"], []).append(place)
    chosen = random.choice(list(places), int(share * len(places)), replace=False).tolist()
    changed, wrong = [dict(row) for row in rows], set()
    for name, other in zip(chosen, chosen[1:] + chosen[:1], strict=True):
        for to, source in list(zip(places[name], places[other], strict=False))[
            : None if whole_images else 1
        ]:
            changed[to]["caption"] = rows[source]["caption"]
            wrong |= {name} if rows[to]["caption"] != rows[source]["caption"] else set()
    return changed, wrong


def copies(data: Path, out: Path) -> Result:
    rows, planted = list({row["id"]: row for row in rows_of(data / "flickr8k")}.values()), {}
    (out / "copies").mkdir(parents=True, exist_ok=True)
    for place, kind in zip(
        random.choice(len(rows), 500, replace=False), list(EDITS) * 100, strict=True
    ):
        quality = int(random.integers(20, 60)) if kind == "recompressed" else 90
        path = out / "copies" / f"copy{place}.jpg"
        EDITS[kind](Image.open(rows[place]["image"])).save(path, quality=quality)
        rows.append(rows[place] | {"id": path.name, "image": str(path)})
        planted[rows[place]["id"], path.name] = kind
    found = audit(write_table(out / "copies.csv", rows), out, "--set", "data.find_similar=false")
    pairs = {
        (a, b) for ids in found["duplicates"] for at, a in enumerate(ids) for b in ids[at + 1 :]
    }
    recall = {
        kind: np.mean([pair in pairs for pair in planted if planted[pair] == kind])
        for kind in EDITS
    }
    hits = len(pairs & set(planted))
    return {
        "recall": hits / len(planted),
        "precision": hits / len(pairs),
        "by_kind": recall,
        "others": sorted(pairs - set(planted)),
    }


def captions(data: Path, out: Path) -> Result:
    result = {}
    for name, source, whole in (
        ("grocery", "grocery/products.csv", True),
        ("flickr8k", "flickr8k", True),
        ("flickr8k, one of five", "flickr8k", False),
    ):
        rows, wrong = swapped(rows_of(data / source), 0.05, whole)
        found = audit(write_table(out / f"{name}.csv", rows), out)["doubtful_captions"]
        is_wrong, scores, flags = (
            np.array(values)
            for values in zip(
                *((r["id"] in wrong, r["score"], r["is_doubtful"]) for r in found), strict=True
            )
        )
        result[name] = {
            "auroc": roc_auc_score(is_wrong, scores),
            "flagged": int(flags.sum()),
            "precision": is_wrong[flags].mean(),
            "recall": flags[is_wrong].mean(),
        }
    return result


def cleaning(data: Path, out: Path) -> Result:
    """search_small with a fifth of the training captions swapped, and then without the doubtful."""
    rows = rows_of(data / "grocery/products.csv")
    training, _ = swapped([row for row in rows if row["split"] == "train"], 0.2, True)
    table = write_table(
        out / "noisy/table.csv", training + [r for r in rows if r["split"] == "val"]
    )
    workspace = capsight.Workspace.create(out / "cleaning", data=table, presets=["search_small"])
    (workspace.root / ".capsight").mkdir(exist_ok=True)
    (workspace.root / ".capsight/cache").symlink_to(out / "cache")
    noisy = workspace.run()
    found = json.loads((workspace.root / "artifacts/data_report/audit.json").read_text())
    doubtful = {row["id"] for row in found["doubtful_captions"]} & {row["id"] for row in training}
    write_table(
        workspace.root / "corrections.csv", [{"id": n, "action": "drop"} for n in sorted(doubtful)]
    )
    cleaned = workspace.run()
    (verdict,) = workspace.compare(noisy.model, cleaned.model).verdicts
    return {"dropped": len(doubtful)} | {
        key: verdict[key]
        for key in ("metric", "other_score", "score", "difference", "low", "high", "outcome")
    }


def leaks(data: Path, out: Path) -> Result:
    """A probe on ResNet-18, whose features made no group, against the published validation set."""
    rows = rows_of(data / "grocery/products.csv")
    rows.sort(key=lambda row: row["split"])
    count = sum(row["split"] == "train" for row in rows)
    table = write_table(out / "training/table.csv", rows[:count])
    source, cache = (
        open_source(str(table), SourceConfig()),
        FeatureCache([out / "cache/features"], 20, print),
    )
    pack_all(source, out / "training/packed", Rules("captions"), print)
    packed = PackedDataset(
        out / "training/packed",
        lambda shards: similarity_features(cache, choose_hardware("auto"), shards),
    )
    division = divide(packed, plan := SplitPlan.of(source, SourceConfig()))
    features = capsight.load(imported_resnet18(out / "resnet18")).embed([r["image"] for r in rows])
    features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)
    labels = np.array([row["caption"] for row in rows])

    def scores(splits: Any) -> list[float]:
        fitted, held = (np.flatnonzero(splits == split) for split in (TRAIN, TEST))
        probe = LogisticRegression(C=0.1, tol=1e-3).fit(features[fitted], labels[fitted])
        return [probe.score(features[part], labels[part]) for part in (held, slice(count, None))]

    def over_draws(groups: Any) -> Result:
        found = np.array(
            [
                scores(plan.divide(groups, random.random(count), np.zeros(count, bool)))
                for _ in range(10)
            ]
        )
        gaps = found[:, 0] - found[:, 1]
        return {
            "held_out_and_published": found.mean(axis=0).tolist(),
            "gaps": [gaps.min(), gaps.mean(), gaps.max()],
        }

    return {
        "groups": len(set(division.groups)),
        "as_drawn": scores(division.splits),
        "by_group": over_draws(division.groups),
        "at_random": over_draws(np.arange(count)),
    }


def scale(data: Path, out: Path) -> Result:
    """Mosaics of four photographs each. DINOv2's pass is left out: random features stand in."""
    tiles = [Image.open(path).resize((48, 48)) for path in sorted(data.glob("flickr8k/images/*"))]
    (folder := out / "mosaics").mkdir(parents=True, exist_ok=True)
    texts, rows, result = [row["caption"] for row in rows_of(data / "flickr8k")], [], {}
    for count in (10_000, 100_000):
        for number in range(len(rows), count):
            mosaic = Image.new("RGB", (96, 96))
            for corner, tile in enumerate(random.integers(len(tiles), size=4)):
                mosaic.paste(tiles[tile], (corner % 2 * 48, corner // 2 * 48))
            mosaic.save(folder / f"{number}.jpg")
            rows.append({"image": f"{number}.jpg", "caption": texts[number % len(texts)]})
        table, started = write_table(folder / "table.csv", rows), time.perf_counter()
        found = audit(table, out, "--set", "data.find_similar=false")
        seconds, peak = (
            time.perf_counter() - started,
            resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
        )
        scenes, noise = random.standard_normal((2, count, 384), np.float32)
        features, numbers, started = (
            scenes[np.arange(count) // 4] + 0.3 * noise,
            np.arange(count),
            time.perf_counter(),
        )
        similar_labels(features)
        score_captions(features, [row["caption"] for row in rows], numbers, numbers)
        result[count] = {
            "seconds": seconds,
            "peak_mib": peak // 1024,
            "sets_of_copies": len(found["duplicates"]),
            "seconds_on_features": time.perf_counter() - started,
            "peak_mib_on_features": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        }
    return result


def main() -> None:
    parts = {part.__name__: part for part in (scale, copies, captions, leaks, cleaning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with flickr8k/ and grocery/")
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    for name in options.parts:
        found = parts[name](options.data.absolute(), options.out.absolute())
        print(name, json.dumps(found, default=float), flush=True)


if __name__ == "__main__":
    main()
