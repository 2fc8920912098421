"""PYTHONPATH=benchmarks python -m grocery DATA SCRATCH

DATA holds grocery. Every figure is from its validation photographs, which choose no weights.
"""

import argparse
import csv
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import capsight
from capsight.api.session import Session
from capsight.config.sections.tasks import DEFAULT_TEMPLATE
from capsight.inference.frozen.precisions import VARIABLE
from capsight.utils.process import claim_process
from commands import run, set_flags

HERE = Path(__file__).parent
SIGLIP = "google/siglip-base-patch16-224"
_CAPTIONS_ALONE = {
    "model.backbone.name": SIGLIP,
    "train.short_queries": False,
    "optimizer.lr": 5e-4,
}
_CAPTIONS_ALONE |= {"train.checks.keep_best.metric": "check/retrieval/mean_recall"}
_CAPTIONS_ALONE |= {"train.checks.tasks.retrieval.short_queries": False}
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "SigLIP on captions alone": ("search", _CAPTIONS_ALONE),
    "search, kind held back": ("search", {"data.query_columns": ["department"]}),
    "search": ("search", {}),
    "classify": ("classify", {"data.label_column": "caption"}),
}


def _table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _scores(model: str, data: Path, out: Path, with_more: bool = True) -> dict[str, Any]:
    every = _table(data / "products.csv")
    rows = [row for row in every if row["split"] == "val"]
    out.mkdir()
    (out / "val.csv").write_text("image,id\n" + "".join(f"{r['image']},{r['id']}\n" for r in rows))
    Session(None).predict(model, out / "val.csv", out / "rows", reading={"images": str(data)})
    stored = pq.read_table(out / "rows").to_pydict()
    by_name = {
        Path(name).stem: row for name, row in zip(stored["image"], stored["embedding"], strict=True)
    }
    images, loaded = np.array([by_name[row["id"]] for row in rows]), capsight.load(model)

    def top1(column: str, texts: dict[str, str]) -> float:
        said = np.array(list(texts))[(images @ loaded.embed_text(texts.values()).T).argmax(axis=1)]
        return float(100 * np.mean(said == [row[column] for row in rows]))

    found: dict[str, Any] = {}
    for column in ("caption", "kind"):
        names = sorted({row[column] for row in every})
        found[column] = top1(column, {name: DEFAULT_TEMPLATE.format(name) for name in names})
        found[f"{column}, bare"] = (
            top1(column, {name: name for name in names}) if with_more else None
        )
    translated = _table(HERE / "model_translated_kinds.csv")
    for language in list(translated[0])[1:] if with_more else ():
        found[language] = top1("kind", {row["kind"]: row[language] for row in translated})
    return found


def _answered(workspace: Path, data: Path) -> dict[str, float]:
    """The shares of queries that find something among all the photographs, without keywords."""
    session, model, rows = (
        Session(None),
        workspace / "artifacts/model",
        _table(data / "products.csv"),
    )
    session.index(model, data, workspace / "index")
    translated = _table(HERE / "model_translated_kinds.csv")
    queries = {
        "unrelated": (HERE / "model_written_unrelated.txt").read_text().splitlines(),
        "products and kinds": sorted({row[key] for row in rows for key in ("caption", "kind")}),
        "translated kinds": [text for row in translated for text in list(row.values())[1:]],
    }
    return {
        name: 100
        * np.mean(
            [
                bool(session.search(model, workspace / "index", text=t, top=1, keywords=False))
                for t in texts
            ]
        )
        for name, texts in queries.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    arguments = parser.parse_args()
    data, scratch = arguments.data.resolve() / "grocery", arguments.scratch.resolve()
    claim_process()
    scratch.mkdir(parents=True)

    def show(name: str, found: Any) -> None:
        print(name, json.dumps(found), flush=True)

    for number, name in enumerate((SIGLIP, SIGLIP.replace("siglip", "siglip2"))):
        show(name, _scores(f"hf:{name}", data, scratch / f"download{number}"))
    for number, (name, (preset, settings)) in enumerate(RUNS.items()):
        root = scratch / f"{preset}{number}"
        run("capsight", "init", root, "--data", data, "--preset", preset, *set_flags(settings))
        print(run("capsight", "run", cwd=root))
        if preset == "search":
            show(name, _scores(str(root / "artifacts/model"), data, scratch / f"scores{number}"))
    show("answered", _answered(scratch / "search2", data))
    run("capsight", "init", root := scratch / "budget", "--data", data)
    print(run("capsight", "run", "--budget", "25m", cwd=root))
    show("search with a budget", _scores(str(root / "artifacts/model"), data, scratch / "blocks"))
    os.environ[VARIABLE] = "fp32"
    show(
        "in fp32", _scores(str(scratch / "search2/artifacts/model"), data, scratch / "fp32", False)
    )


if __name__ == "__main__":
    main()
