"""Predictions as a folder of Parquet files, each of which is whole or absent."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from capsight.errors import CapsightError
from capsight.prediction.predictor import Asked, Row
from capsight.utils.files import flush_to_disk, read_versioned, write_json

FORMAT_VERSION = 1
# Parquet's readers pass over names that begin so.
HEADER, LOCK, _DRAFT = "_predictions.json", "_lock", "_draft"
_DIFFERENT = {
    "model_digest": "by another model",
    "source": "of another source",
    "settings": "with other columns or settings",
}


class ParquetStore:
    def __init__(self, folder: Path, asked: Asked, constants: dict[str, Any]) -> None:
        """`constants` are the model's columns."""
        self._folder, self._constants = folder, constants
        columns = {"image": pa.string(), "embedding": pa.list_(pa.float32())}
        columns |= {"caption": pa.string()} if asked.decoding else {}
        columns |= {} if asked.labels is None else {"label": pa.string(), "score": pa.float32()}
        columns |= {"error": pa.string(), "model": pa.string(), "model_version": pa.int64()}
        self._schema = pa.schema(columns | {"model_digest": pa.string(), "stamp": pa.string()})
        self._next = 1 + max(self._numbers(), default=-1)

    def claim(self, facts: dict[str, Any], replaces: bool) -> None:
        """Rows of two models, sources or settings must not be mixed."""
        if (header := self._folder / HEADER).exists():
            stored = read_versioned(header, FORMAT_VERSION, remedy="Give another --out.")
            differing = [key for key, value in facts.items() if stored.get(key) != value]
            if differing and not replaces and self._numbers():
                raise CapsightError(
                    f"{self._folder} holds predictions {_DIFFERENT[differing[0]]}. "
                    "Give another --out, or --replace."
                )
            for number in self._numbers() if differing else ():
                self._part(number).unlink()
        write_json(header, {"format_version": FORMAT_VERSION, **facts})

    def known(self) -> Iterator[tuple[str, str | None, int]]:
        for number in self._numbers():
            table = self._read(number, ["image", "stamp"])
            for image, stamp in zip(*(own.to_pylist() for own in table.columns), strict=True):
                yield image, stamp, number

    def remove(self, rows: list[tuple[str, int]]) -> None:
        by_part = defaultdict(list)
        for image, number in rows:
            by_part[number].append(image)
        for number, images in by_part.items():
            if not self._part(number).exists():
                continue
            table = self._read(number)
            if len(rest := table.filter(pc.invert(pc.is_in(table["image"], pa.array(images))))):
                self._write(number, rest)
            else:
                self._part(number).unlink()

    def add(self, rows: list[Row]) -> None:
        self._write(
            self._next, pa.Table.from_pylist([row | self._constants for row in rows], self._schema)
        )
        self._next += 1

    def _numbers(self) -> list[int]:
        return sorted(
            int(own.stem[-8:]) for own in self._folder.glob(f"part-{'[0-9]' * 8}.parquet")
        )

    def _part(self, number: int) -> Path:
        return self._folder / f"part-{number:08}.parquet"

    def _read(self, number: int, columns: list[str] | None = None) -> pa.Table:
        try:
            with self._part(number).open("rb") as file:
                return pq.ParquetFile(file).read(columns)
        except (pa.ArrowException, KeyError) as error:
            raise CapsightError(
                f"{self._part(number)} is damaged. Delete it, and its images are predicted again."
            ) from error

    def _write(self, number: int, table: pa.Table) -> None:
        with (draft := self._folder / _DRAFT).open("wb") as file:
            pq.write_table(table, file)
        flush_to_disk(draft)
        draft.replace(self._part(number))
