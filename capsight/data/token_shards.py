"""Writes token ids in shards whose rows match the prepared images'."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from capsight.data.shards import FORMAT_VERSION, MANIFEST, Shards, write_shard
from capsight.data.text.normalization import mirror_caption
from capsight.data.text.tokenizer import Tokenizer
from capsight.utils.files import write_json

_CAPTIONS = pa.list_(pa.list_(pa.int32()))
# `mirrored` is null for the many images whose captions name no side.
_SCHEMA = pa.schema({"tokens": _CAPTIONS, "mirrored": _CAPTIONS})


def tokenize(prepared: Path, tokenizer: Tokenizer, max_length: int, folder: Path) -> None:
    """The training split only: evaluation tokenizes with the bundle that it is given."""
    folder.mkdir(parents=True, exist_ok=True)
    shards = [
        write_shard(
            folder / f"train-{number:05}.arrow",
            [_row(captions, tokenizer, max_length) for captions in shard],
            _SCHEMA,
        )
        for number, shard in enumerate(Shards(prepared, "train").column_by_shard("captions"))
    ]
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "splits": {"train": shards}})


def _row(captions: list[str], tokenizer: Tokenizer, max_length: int) -> dict[str, Any]:
    plain = [tokenizer.normalize(caption) for caption in captions]
    mirrored = [mirror_caption(caption) for caption in plain]
    return {
        "tokens": [tokenizer.encode(text, max_length) for text in plain],
        "mirrored": (
            None if mirrored == plain else [tokenizer.encode(text, max_length) for text in mirrored]
        ),
    }
