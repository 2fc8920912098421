"""Arrow IPC shards with a manifest, read through memory maps."""

import copy
import hashlib
import json
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from capsight.config.tokens import END, START
from capsight.config.validation import validate_as
from capsight.data.deep_images import UnusableError
from capsight.data.digests import content_digest, image_key
from capsight.data.images import UnreadableImageError, open_image
from capsight.data.pixel_range import PixelRange
from capsight.data.samples import Objects
from capsight.errors import CapsightError, ResourceError, suggestion
from capsight.utils.files import read_versioned

FORMAT_VERSION = 1
WITH_PIXEL_RANGE = 2
"""The version of data with deep images, which an earlier release would misread."""
MANIFEST = "manifest.json"
GROUPS = "groups.json"
"""The groups of the held-out splits. It is absent where each image is a group by itself."""
QUERIES = "queries.json"
"""Each image's values in the descriptive columns. It is absent where there are none."""
# Linux allows a process 65,530 maps in all.
MOST_MAPPED = 16_000


def write_shard(path: Path, rows: list[dict[str, Any]], schema: pa.Schema) -> dict[str, Any]:
    """Write one shard and give its entry in the manifest."""
    with pa.ipc.new_file(str(path), schema) as writer:
        writer.write_batch(pa.RecordBatch.from_pylist(rows, schema))
    return {"file": path.name, "rows": len(rows)}


def is_prepared(folder: Path) -> bool:
    """Users' own datasets may have a manifest.json too."""
    return (folder / MANIFEST).is_file() and any(
        any(folder.glob(f"{split}-*.arrow")) for split in ("train", "val")
    )


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise CapsightError(f"{folder} holds no prepared data. Run `dvc repro` or `dvc pull`.")
    return read_versioned(folder / MANIFEST, WITH_PIXEL_RANGE, "splits")


def read_groups(folder: Path, split: str) -> NDArray[np.int64]:
    """A label for each image of a held-out split, which related images share."""
    stored = (
        read_versioned(folder / GROUPS, 1, "splits")["splits"] if (folder / GROUPS).exists() else {}
    )
    return np.array(stored.get(split) or range(len(Shards(folder, split))), np.int64)


class Shards:
    """The rows of a split, or of several, by index. No row is kept as a Python object.

    A shard is mapped when first touched. With `in_memory`, all are read now, and forked workers
    share that copy.
    """

    def __init__(self, folder: Path, split: str | Sequence[str], in_memory: bool = False) -> None:
        manifest = read_manifest(folder)
        entries = []
        for name in [split] if isinstance(split, str) else split:
            if name not in manifest["splits"]:
                known = suggestion(name, manifest["splits"])
                raise CapsightError(f"{folder} has no {name} split. {known}")
            entries += manifest["splits"][name]
        self.format: str = manifest.get("source_format", "")
        self.kind: str = manifest.get("kind", "captions")
        self.classes: list[str] = manifest.get("classes", [])
        self.categories: list[dict[str, Any]] = manifest.get("categories", [])
        stored = manifest.get("pixel_range")
        self.pixel_range = validate_as(PixelRange, stored, folder / MANIFEST) if stored else None
        self._folder, self._files = folder, [entry["file"] for entry in entries]
        self.starts = [0, *accumulate(entry["rows"] for entry in entries)]
        self._open: dict[int, pa.RecordBatch] = {}
        self._in_memory, self._splits = in_memory, [split] if isinstance(split, str) else split
        self._queries_digest: str = manifest.get("queries_sha256", "")
        if in_memory:
            _check_memory(sum((folder / file).stat().st_size for file in self._files), folder)
            self._open = {index: self._read(index, pa.OSFile) for index in range(len(entries))}

    def __len__(self) -> int:
        return self.starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the files itself, rather than receiving copies.
        return self.__dict__ | {"_open": {}}

    def value(self, row: int, column: str) -> Any:
        shard = bisect_right(self.starts, row) - 1
        return self._shard(shard).column(column)[row - self.starts[shard]].as_py()

    def expect(self, now: Sequence[int], soon: Sequence[int]) -> None:
        """Unmaps the other shards, since only these will be read for a while."""
        if not self._in_memory:
            self._open = {index: self._open[index] for index in now if index in self._open}

    def content_digest(self) -> str:
        """Wherever the files lie. Of an image, the stored digest and the size are enough."""
        digest = hashlib.sha256(self.meanings())
        for shard in self.batches():
            for name, column in zip(shard.schema.names, shard.columns, strict=True):
                buffers = column.buffers()
                for buffer in buffers[:-1] if name == "image" and self.has("digest") else buffers:
                    digest.update(buffer or b"")
        return digest.hexdigest()

    def meanings(self) -> bytes:
        """Bytes for a digest: what its labels and its pixels' values stand for."""
        pixels = self.pixel_range.model_dump_json() if self.pixel_range else ""
        return (ascii(self.classes) + pixels + self._queries_digest).encode()

    def column_queries(self) -> list[list[str]]:
        """The queries from the user's columns by row, if any were stored."""
        if not self._queries_digest:
            return []
        stored = read_versioned(self._folder / QUERIES, 1, "splits")["splits"]
        return [values for split in self._splits for values in stored[split]]

    def seen_with(self, pixel_range: PixelRange | None) -> "Shards":
        """A model's own range, if it has one, holds for any data that it is shown."""
        if pixel_range in (None, self.pixel_range):
            return self
        other = copy.copy(self)
        other.pixel_range, other._open = pixel_range, self._open
        return other

    def has(self, column: str) -> bool:
        """The earliest shards hold `key`, `image`, `captions` and `labels` only."""
        return column in self._shard(0).schema.names

    def id(self, row: int) -> int | str:
        """The dataset's own, or else the image's name."""
        stored = json.loads(self.value(row, "id")) if self.has("id") else None
        return self.value(row, "key") if stored is None else stored

    def objects(self, row: int) -> Objects:
        return json.loads(self.value(row, "objects") or '{"size": null, "instances": []}')

    def image(self, row: int) -> Image.Image:
        with self.naming_damage(row):
            return open_image(self.value(row, "image"), None, self.pixel_range)

    def image_key(self, row: int) -> int:
        """An image's `image_key`, if it was not shrunk. The image is seldom read for it."""
        shard = bisect_right(self.starts, row) - 1
        stored = self._shard(shard).column("image")[row - self.starts[shard]].as_buffer()
        return image_key(stored, self.value(row, "digest") if self.has("digest") else None)

    @contextmanager
    def naming_damage(self, row: int) -> Iterator[None]:
        """Names the shard if an image fails to decode, since it was whole when packed."""
        try:
            yield
        except UnreadableImageError as error:
            if isinstance(error.__cause__, UnusableError):
                name = f"{self._folder}, {self.value(row, 'key')}"
                raise UnreadableImageError(name, error.cause) from error
            raise self._damaged(bisect_right(self.starts, row) - 1) from error

    def check_tokens(self, vocabulary_size: int) -> None:
        """Checks that every caption runs from the start token, by known ids, to the end token."""
        for index in range(len(self._files)):
            for captions in (column.flatten() for column in self._shard(index).columns):
                ids, ends = captions.values.to_numpy(), captions.offsets.to_numpy()
                if len(captions) and not (
                    (np.diff(ends) >= 2).all()
                    and ((ids >= 0) & (ids < vocabulary_size)).all()
                    and (ids[ends[:-1]] == START).all()
                    and (ids[ends[1:] - 1] == END).all()
                ):
                    raise self._damaged(index)

    def column_by_shard(self, column: str) -> Iterator[list[Any]]:
        for shard in range(len(self._files)):
            yield self._shard(shard).column(column).to_pylist()

    def batches(self) -> Iterator[pa.RecordBatch]:
        return map(self._shard, range(len(self._files)))

    def digest(self, row: int) -> int:
        """The digest of the image's file, as it was before any shrinking."""
        return (
            self.value(row, "digest")
            if self.has("digest")
            else content_digest(self.value(row, "image"))
        )

    def description(self, row: int) -> str:
        """The image's first caption, or else the names of its classes."""
        labels = ", ".join(self.classes[label] for label in self.value(row, "labels"))
        return next(iter(self.value(row, "captions")), labels)

    def captions(self) -> Iterator[str]:
        return (
            text
            for shard in self.column_by_shard("captions")
            for captions in shard
            for text in captions
        )

    def list_sizes(
        self, column: str, rows: NDArray[np.int64], inner: NDArray[np.int64] | None = None
    ) -> NDArray[np.int64]:
        """The length of each row's list, or of one of the lists inside it, without reading them."""
        sizes, starts = np.empty(len(rows), np.int64), np.array(self.starts)
        shards = np.searchsorted(starts, rows, "right") - 1
        order = np.argsort(shards)
        for part in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
            shard = int(shards[part[0]])
            lists, places = self._shard(shard).column(column), rows[part] - starts[shard]
            if inner is not None:
                lists, places = lists.values, lists.offsets.to_numpy()[places] + inner[part]
            offsets = lists.offsets.to_numpy()
            sizes[part] = offsets[places + 1] - offsets[places]
        return sizes

    def _shard(self, index: int) -> pa.RecordBatch:
        if index not in self._open:
            if len(self._open) >= MOST_MAPPED:
                del self._open[next(iter(self._open))]
            self._open[index] = self._read(index, pa.memory_map)
        return self._open[index]

    def _path(self, index: int) -> Path:
        return self._folder / self._files[index]

    def _read(self, index: int, open_file: Callable[[str], Any]) -> pa.RecordBatch:
        path = self._path(index)
        try:
            # A map outlives its file descriptor, of which a process may have only 1024.
            with open_file(str(path)) as file:
                batch = pa.ipc.open_file(file).get_batch(0)
            batch.validate(full=True)  # Offsets and text; no image is read.
        except (OSError, ValueError, pa.ArrowException) as error:
            raise self._damaged(index) from error
        if len(batch) != self.starts[index + 1] - self.starts[index]:
            raise self._damaged(index)
        return batch

    def _damaged(self, index: int) -> CapsightError:
        return CapsightError(
            f"{self._folder / self._files[index]}: this shard is missing or damaged. Run "
            "`dvc checkout --force`; if that does not repair it, `dvc repro --force`."
        )


def _check_memory(size: int, folder: Path) -> None:
    if size > (free := psutil.virtual_memory().available):
        raise ResourceError(
            f"{folder} needs {size / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} are free. "
            "Set runtime.cache to mapped."
        )
