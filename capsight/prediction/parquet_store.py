"""Predictions as a folder of Parquet files, each of which is whole or absent."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from capsight.errors import CapsightError
from capsight.inference.predictor import PredictionRequest, PredictionRow
from capsight.utils.files import flush_to_disk, read_versioned, replacing, write_json
from capsight.utils.interrupts import uninterrupted

FORMAT_VERSION = 2
"""Version 1 had no checksums, and its stamps no digest, so its files are predicted again."""
# Parquet's readers pass over names that begin so.
HEADER, LOCK, _DRAFT = "_predictions.json", "_lock", "_draft"
# A replacement's folder is renamed as it passes each step, so that a kill can be taken up.
_FILLING, _WHOLE, _MOVING = "_replacement", "_replacement_whole", "_replacement_moving"
_ALWAYS_THERE = ["image", "embedding", "error", "model", "model_digest", "stamp"]
_OF_THE_RECORD = ("id", "columns")
_DIFFERENT = {
    "model_digest": "by another model",
    "source": "of another source",
    "settings": "with other columns or settings",
}


class ParquetStore:
    def __init__(self, folder: Path, request: PredictionRequest, constants: dict[str, Any]) -> None:
        """`constants` are the model's columns."""
        self._folder, self._request, self._constants = folder, request, constants
        columns = {"image": pa.string(), "embedding": pa.list_(pa.float32())}
        columns |= {"caption": pa.string()} if request.decoding else {}
        columns |= {} if request.labels is None else {"label": pa.string(), "score": pa.float32()}
        columns |= {"error": pa.string(), "model": pa.string(), "model_version": pa.int64()}
        self._schema = pa.schema(columns | {"model_digest": pa.string(), "stamp": pa.string()})
        self._finish_replacing()
        self._next = 1 + max(self._numbers(), default=-1)

    def differences(self, facts: dict[str, Any]) -> list[str]:
        """The facts in which its rows differ. Such rows must not be mixed with new ones."""
        if not ((header := self._folder / HEADER).exists() and self._numbers()):
            return []
        stored = read_versioned(header, FORMAT_VERSION, remedy="Give another --out.")
        return [key for key, value in facts.items() if stored.get(key) != value]

    def claim(self, facts: dict[str, Any]) -> None:
        if differing := self.differences(facts):
            raise CapsightError(
                f"{self._folder} holds predictions {_DIFFERENT[differing[0]]}. "
                "Give another --out, or --replace."
            )
        write_json(self._folder / HEADER, {"format_version": FORMAT_VERSION, **facts})

    def replacement(self, facts: dict[str, Any]) -> "ParquetStore":
        """A store to fill beside this one. It goes on from an earlier try with the same facts."""
        store = ParquetStore(self._folder / _FILLING, self._request, self._constants)
        if store.differences(facts):
            shutil.rmtree(self._folder / _FILLING)
        store.claim(facts)
        return store

    def take_replacement(self) -> None:
        (self._folder / _FILLING).rename(self._folder / _WHOLE)
        self._finish_replacing()

    def _finish_replacing(self) -> None:
        whole, moving = self._folder / _WHOLE, self._folder / _MOVING
        with uninterrupted():
            if whole.exists():
                for number in self._numbers():
                    self._part(number).unlink()
                whole.rename(moving)
            if moving.exists():
                for path in sorted(moving.iterdir()):
                    path.replace(self._folder / path.name)
                moving.rmdir()

    def known(self) -> Iterator[tuple[str, str | None, int]]:
        for number in self._numbers():
            table = self._read(number)  # All columns, so that each one's checksums are tested.
            columns = (table[name].to_pylist() for name in ("image", "stamp", "error"))
            for image, stamp, error in zip(*columns, strict=True):
                yield image, None if error else stamp, number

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

    def restamp(self, rows: list[tuple[str, str, int]]) -> None:
        stamps = {image: stamp for image, stamp, _ in rows}
        for number in {number for _, _, number in rows}:
            table = self._read(number)
            column = map(stamps.get, table["image"].to_pylist(), table["stamp"].to_pylist())
            place = table.schema.get_field_index("stamp")
            self._write(number, table.set_column(place, "stamp", pa.array(column, pa.string())))

    def add(self, rows: list[PredictionRow]) -> None:
        if rows:
            filled = [row | self._constants for row in rows]
            self._write(self._next, pa.Table.from_pylist(filled, self._schema))
            self._next += 1

    def set_records(self, records: pa.Table | None) -> None:
        """Gives each row its image's `id` and `columns`. Only files that differ are written."""
        for number in self._numbers():
            stored = self._read(number)
            table = stored.drop_columns(
                [name for name in _OF_THE_RECORD if name in stored.column_names]
            )
            if records:
                rows = records.take(pc.index_in(table["image"], records["image"]))
                for name in (name for name in _OF_THE_RECORD if name in rows.column_names):
                    table = table.append_column(name, rows[name])
            if not table.equals(stored):
                self._write(number, table)

    def _numbers(self) -> list[int]:
        return sorted(
            int(path.stem[-8:]) for path in self._folder.glob(f"part-{'[0-9]' * 8}.parquet")
        )

    def _part(self, number: int) -> Path:
        return self._folder / f"part-{number:08}.parquet"

    def _read(self, number: int) -> pa.Table:
        try:
            with self._part(number).open("rb") as file:
                table = pq.ParquetFile(file, page_checksum_verification=True).read()
            table.select(_ALWAYS_THERE)  # Checksums do not cover the columns' names.
            return table
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            if getattr(error, "errno", None):
                raise  # The system's error, and not the file's.
            raise CapsightError(
                f"{self._part(number)} is damaged. Delete it, and its images are predicted again."
            ) from error

    def _write(self, number: int, table: pa.Table) -> None:
        with replacing(self._part(number), _DRAFT) as draft:
            with draft.open("wb") as file:
                pq.write_table(table, file, write_page_checksum=True)
            flush_to_disk(draft)
