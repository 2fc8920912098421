"""A page that shows what was prepared."""

from collections import Counter
from pathlib import Path

import numpy as np

from capsight.config.schema import VocabularyConfig
from capsight.config.tokens import UNKNOWN
from capsight.data.prepare.findings import Findings
from capsight.data.prepare.pipeline import Preparation, first_problems
from capsight.data.records import RECORDS
from capsight.data.shards import Shards, read_manifest
from capsight.data.text.tokenizer import largest_tokenizer
from capsight.data.text.words import count_words
from capsight.reporting.audits import AUDIT
from capsight.reporting.contact_sheet import contact_sheet
from capsight.reporting.pages import fitted, write_page
from capsight.utils.files import write_json
from capsight.utils.limits import MAX_CAPTION_CHARACTERS

_TILES, _BARS, _PROBLEMS_SHOWN = 18, 40, 100


def write_data_report(preparation: Preparation, folder: Path) -> dict[str, float]:
    """Writes the report, and returns the counts, which depend on the prepared data alone."""
    prepared, division, outcome = preparation
    manifest, train = read_manifest(prepared), Shards(prepared, "train")
    audit = Findings.of(division.packed, outcome.lost).for_page()
    write_json(folder / AUDIT, {"format_version": 1, **audit["found"]})
    division.write_records(folder / RECORDS)
    counts: dict[str, float] = dict(manifest["counts"])
    if train.kind == "captions":
        counts["unknown_token_rate"] = _unknown_token_rate(train, Shards(prepared, "val"))
        title, histogram = "Training captions, by their length in words", _lengths(train)
    else:
        counts["classes"] = len(train.classes) - (train.kind == "objects")
        title, histogram = "Training images of the largest classes", _class_sizes(train)

    tiles = []
    for row in np.unique(np.linspace(0, len(train) - 1, _TILES).astype(int)).tolist():
        text = train.description(row)
        tiles.append((fitted(train.image(row), 192), train.value(row, "key"), text))
    write_json(folder / "report.json", {"counts": counts, "histogram": histogram})
    contact_sheet([(image, text) for image, _, text in tiles]).save(folder / "contact_sheet.png")
    write_page(
        folder / "report.html",
        "data_report",
        format=manifest["source_format"],
        counts=counts,
        warnings=outcome.warnings,
        audit=audit,
        pixel_range=train.pixel_range,
        histogram_title=title,
        histogram=histogram,
        tiles=tiles,
        problems=first_problems(prepared, _PROBLEMS_SHOWN),
    )
    return counts


def _unknown_token_rate(train: Shards, validation: Shards) -> float:
    tokenizer = largest_tokenizer(train.captions(), VocabularyConfig())
    unknown = total = 0
    for caption in validation.captions():
        tokens = tokenizer.encode(caption, 2 * MAX_CAPTION_CHARACTERS)[1:-1]
        unknown, total = unknown + tokens.count(UNKNOWN), total + len(tokens)
    return unknown / max(1, total)


def _lengths(shards: Shards) -> dict[str, int]:
    lengths = Counter(count_words(caption) for caption in shards.captions())
    step = -(-min(max(lengths), 10 * _BARS) // _BARS)
    bars = Counter[int]()
    for length, count in lengths.items():
        bars[min((length - 1) // step, _BARS)] += count

    def name(bar: int) -> str:
        if bar == _BARS:
            return f"over {bar * step}"
        return str(bar + 1) if step == 1 else f"{bar * step + 1} to {(bar + 1) * step}"

    return {name(bar): bars[bar] for bar in range(min(bars), max(bars) + 1)}


def _class_sizes(shards: Shards) -> dict[str, int]:
    rows = (labels for shard in shards.column_by_shard("labels") for labels in shard)
    return dict(Counter(shards.classes[x] for labels in rows for x in labels).most_common(_BARS))
