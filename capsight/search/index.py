"""Writes an index: a LanceDB table of a source's embeddings, which knows the model that made it."""

import hashlib
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capsight.config.sections.data import is_url
from capsight.data.records import RECORDS, read_records
from capsight.errors import CapsightError, printable
from capsight.inference.predictor import PredictionRow
from capsight.search.tuning import cluster, tuned
from capsight.utils.files import file_checksum, file_digest, read_versioned, write_json
from capsight.utils.terminal import Report
from capsight.utils.vectors import Vectors, unit

FORMAT_VERSION = 2
"""Version 1 has no checksums, thumbnails, words or `relative_root`, and was tuned on its own images
alone.
"""
HEADER, LOCK = "index.json", "index.lock"
OTHER_MODELS = ".models"
"""The folder in an index where a service keeps the same source's indexes by other models."""
APPROXIMATE_FROM = 50_000
"""Below so many images, a scan is quick enough."""
# Compacting writes the whole table anew, so small updates wait for one another.
_CHANGED_SHARE, _MOST_VERSIONS = 0.05, 100
_NAMES_TRIED = 50
_REMEDY = "Delete the folder, and run `capsight index` again."


def is_index(folder: Path) -> bool:
    return ((folder / HEADER).is_file() and (folder / LOCK).exists()) or any(
        folder.glob("images-*.lance")
    )


def index_for(folder: Path, digest: str) -> Path:
    """Where this model's index of the folder's source is, or would be built beside another's."""
    made_by = read_index_header(folder).get("model_digest") if is_index(folder) else None
    return folder if made_by in (None, digest) else folder / OTHER_MODELS / digest[:12]


def header_text(folder: Path) -> str:
    """The header's text, which changes with the index's content. Empty if it has none."""
    return (folder / HEADER).read_text(errors="replace") if (folder / HEADER).is_file() else ""


class DamagedIndexError(CapsightError):
    """An index cannot be read: it is damaged, or an update has just compacted its files."""


@contextmanager
def explained_damage(folder: Path) -> Iterator[None]:
    """LanceDB's errors have no types of their own, so they are known by where they were raised."""
    try:
        yield
    except CapsightError:
        raise
    except Exception as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        # Its streams of batches raise from within pyarrow.
        if not any("lancedb" in Path(file).parts or file.endswith("ipc.pxi") for file in files):
            raise
        cause = printable(str(error).partition(", /")[0][:200])
        raise DamagedIndexError(
            f"The index {folder} is damaged, or its disk is full ({cause}). {_REMEDY}"
        ) from error


def connect(folder: Path) -> Any:
    os.environ.setdefault("LANCEDB_LOG", "off")
    import lancedb

    return lancedb.connect(folder.absolute())


def read_index_header(folder: Path) -> dict[str, Any]:
    if not (folder / HEADER).exists():
        raise CapsightError(f"The index {folder} is damaged: it has no {HEADER}. {_REMEDY}")
    header = read_versioned(folder / HEADER, FORMAT_VERSION, remedy=_REMEDY)
    keys = ("table", "model", "model_digest", "source", "root", "tuning") if len(header) > 1 else ()
    return read_versioned(folder / HEADER, FORMAT_VERSION, *keys, remedy=_REMEDY)


def verify_checksums(folder: Path, header: dict[str, Any]) -> None:
    """LanceDB never changes a file, but it does delete those that it has compacted."""
    for name, checksum in header.get("checksums", {}).items():
        with suppress(FileNotFoundError):
            if file_checksum(folder / name) != checksum:
                raise CapsightError(
                    f"The index {folder} is damaged in {printable(name)}. {_REMEDY}"
                )


def _names(table: Any, count: int | None = None) -> Iterator[str]:
    for batch in table.search().select(["image"]).limit(count).to_batches():
        yield from batch["image"].to_pylist()


def _roots(folder: Path, header: dict[str, Any]) -> list[str]:
    """Where the images are if they moved with the index, and where they were."""
    relative = header.get("relative_root")
    moved = [os.path.normpath(folder.absolute() / relative)] if relative else []
    return [*moved, header["root"]]


def _found_under(root: str, names: list[str]) -> int:
    # A name inside an archive leads through a file.
    tops = ((name, name.partition("/")[0]) for name in names)
    return sum(os.path.exists(f"{root}/{n}") or os.path.isfile(f"{root}/{top}") for n, top in tops)


def images_root(folder: Path, header: dict[str, Any], names: list[str]) -> str:
    """What the names of the images start from now."""
    roots, some = _roots(folder, header), names[:_NAMES_TRIED]
    root = max(roots, key=lambda root: _found_under(root, some))
    return root if _found_under(root, some) else roots[-1]


def source_of(folder: Path) -> tuple[str, dict[str, Any]]:
    """Where an index's source is now, and the settings that it was read with."""
    if "table" not in (header := read_index_header(folder)):
        raise unfinished(folder)
    if is_url(source := header["source"]):
        return source, header.get("reading", {})
    with explained_damage(folder):
        names = list(_names(connect(folder).open_table(header["table"]), _NAMES_TRIED))
    below = os.path.relpath(source, header["root"])
    place = os.path.normpath(Path(images_root(folder, header, names), below))
    return place, header.get("reading", {})


def unfinished(folder: Path) -> CapsightError:
    return CapsightError(f"The index {folder} is unfinished. Run `capsight index` again to resume.")


def check_source(folder: Path, source: str, root: str) -> None:
    """Following another source would delete all of this one's rows. A moved one is the same."""
    header = read_index_header(folder) if (folder / HEADER).exists() else {}
    if (stored := header.get("source", source)) == source:
        return
    if not is_url(stored) and (root in _roots(folder, header)[:-1] or not os.path.exists(stored)):
        is_alike = os.path.relpath(stored, header["root"]) == os.path.relpath(source, root)
        names = list(_names(connect(folder).open_table(header["table"]), _NAMES_TRIED))
        if is_alike and 2 * _found_under(root, names) > len(names):
            return
    raise CapsightError(f"{folder} is the index of {printable(stored)}. Give another --out.")


def row_id(image: str) -> int:
    """Rows are deleted by number, so that no name is ever part of a query."""
    return int.from_bytes(hashlib.sha256(image.encode()).digest()[:8]) >> 1


class IndexStore:
    """Writes an index. Each model has its table, and searches use the old one until `finish`."""

    def __init__(self, folder: Path, digest: str, width: int) -> None:
        self._folder, self._digest, self._name = folder, digest, f"images-{digest[:12]}"
        if not (folder / HEADER).exists():
            write_json(folder / HEADER, {"format_version": FORMAT_VERSION})
        self._stored = read_index_header(folder)
        self.is_replacement = self._stored.get("table", self._name) != self._name
        columns = {"id": pa.int64(), "image": pa.string(), "stamp": pa.string()}
        schema = pa.schema(
            columns | {"vector": pa.list_(pa.float32(), width), "thumbnail": pa.binary()}
        )
        self._database, self._width = connect(folder), width
        if not self.is_replacement:
            verify_checksums(folder, self._stored)
        if self._stored.get("table") == self._name:
            self._table = self._database.open_table(self._name)  # Missing, it is damaged.
        else:
            self._table = self._database.create_table(self._name, None, schema, exist_ok=True)
        if "thumbnail" not in self._table.schema.names:
            self._table.add_columns(schema.field("thumbnail"))
        self._schema = schema
        self._changed_rows = 0

    def replaced(self) -> Iterator[str]:
        """The images in the table of the earlier model."""
        if self.is_replacement:
            yield from _names(self._database.open_table(self._stored["table"]))

    def known(self) -> Iterator[tuple[str, str | None, int]]:
        for batch in self._table.search().select(["image", "stamp", "id"]).limit(None).to_batches():
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    def remove(self, rows: list[tuple[str, int]]) -> None:
        if rows:
            self._table.delete(f"id IN ({', '.join(str(int(number)) for _, number in rows)})")
            self._changed_rows += len(rows)

    def restamp(self, rows: list[tuple[str, str, int]]) -> None:
        if rows:
            _, stamps, ids = zip(*rows, strict=True)
            changes = pa.table({"id": pa.array(ids, pa.int64()), "stamp": stamps})
            self._table.merge_insert("id").when_matched_update_all().execute(changes)
            self._changed_rows += len(rows)

    def add(self, rows: list[PredictionRow]) -> None:
        """An unreadable image is left out, and so is tried again by the next call."""
        if rows := [row for row in rows if "error" not in row]:
            images, stamps = ([row[key] for row in rows] for key in ("image", "stamp"))
            vectors = unit(np.stack([row["embedding"] for row in rows]))
            listed = pa.FixedSizeListArray.from_arrays(vectors.ravel(), self._width)
            small = [row.get("thumbnail") for row in rows]
            columns = [list(map(row_id, images)), images, stamps, listed, small]
            self._table.add(pa.table(columns, schema=self._schema))
            self._changed_rows += len(rows)

    def finish(
        self, facts: dict[str, Any], report: Report, text_queries: Callable[[], Vectors | None]
    ) -> None:
        """`text_queries` gives embeddings of short texts, if the model has any."""
        table, rows = self._table, self._table.count_rows()
        stored = {} if self.is_replacement else self._stored
        tuning, changed = stored.get("tuning"), stored.get("changed_rows", 0) + self._changed_rows
        tuning = tuning if tuning and "clusters" in tuning and rows >= APPROXIMATE_FROM else None
        is_outgrown = rows >= APPROXIMATE_FROM and not (tuning and rows < 2 * tuning["rows"])
        is_due = changed > _CHANGED_SHARE * rows or len(table.list_versions()) > _MOST_VERSIONS
        if is_outgrown:
            report(f"Clustering {rows:,} embeddings")
            tuning = {"rows": rows, "clusters": cluster(table)}
        if is_due or is_outgrown:
            with warnings.catch_warnings(action="ignore"):
                table.optimize(cleanup_older_than=timedelta(0))
            changed = 0
            if tuning:
                tuning |= tuned(table, tuning["clusters"], text_queries())
                shares = (f"{share:.1%} for {kind}" for kind, share in tuning["recall"].items())
                report(f"Of the exact ten nearest, it finds {' and '.join(shares)}.")
        root = facts["root"]
        state = {
            "relative_root": None if is_url(root) else os.path.relpath(root or ".", self._folder),
            "model_digest": self._digest,
            "table": self._name,
            "tuning": tuning,
            "changed_rows": changed,
            "words": (words := self._index_words(stored.get("words"))),
            "checksums": self._checksums(stored.get("checksums", {})),
        }
        write_json(self._folder / HEADER, {"format_version": FORMAT_VERSION, **facts, **state})
        for other in (*self._folder.glob("images-*.lance"), *self._folder.glob("words-*.lance")):
            if other.stem not in (self._name, words):
                self._database.drop_table(other.stem)

    def _index_words(self, earlier: str | None) -> str | None:
        """Makes a table for the full-text search of the records, and returns its name."""
        from lancedb.index import FTS

        if not (records := read_records(self._folder / RECORDS, _REMEDY)):
            return None
        name = f"words-{file_digest(self._folder / RECORDS)[:12]}"
        if name != earlier or not (self._folder / f"{name}.lance").is_dir():
            cells = records.drop_columns("image").flatten().columns
            texts = [column.fill_null("") for column in cells if column.type == pa.string()]
            ids = pa.array(map(row_id, records["image"].to_pylist()), pa.int64())
            rows = pa.table({"id": ids, "text": pc.binary_join_element_wise(*texts, "\n")})
            table = self._database.create_table(name, rows, mode="overwrite")
            table.create_index("text", config=FTS(stem=True, remove_stop_words=True))
        return name

    def _checksums(self, verified: dict[str, int]) -> dict[str, int]:
        top = self._folder / f"{self._name}.lance"
        paths = (*top.glob("data/*"), *top.glob("_indices/*/*"), *top.glob("_deletions/*"))
        names = sorted(path.relative_to(self._folder).as_posix() for path in paths)
        return {name: verified.get(name) or file_checksum(self._folder / name) for name in names}
