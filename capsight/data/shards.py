"""Arrow IPC shards with a manifest, read through memory maps."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
from PIL import Image

from capsight.data.images import open_image
from capsight.errors import CapsightError
from capsight.files import read_versioned

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def write_shard(path: Path, rows: list[dict[str, Any]], schema: pa.Schema) -> dict[str, Any]:
    """Write one shard and give its entry in the manifest."""
    with pa.ipc.new_file(str(path), schema) as writer:
        writer.write_batch(pa.RecordBatch.from_pylist(rows, schema))
    return {"file": path.name, "rows": len(rows)}


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise CapsightError(f"{folder} holds no prepared data. Run `dvc repro` or `dvc pull`.")
    return read_versioned(folder / MANIFEST, FORMAT_VERSION)


class Shards:
    """One split's rows, by index. A shard is mapped when first touched; no row is kept."""

    def __init__(self, folder: Path, split: str) -> None:
        manifest = read_manifest(folder)
        entries = manifest["splits"][split]
        self.classes: list[str] = manifest.get("classes", [])
        self._paths = [folder / entry["file"] for entry in entries]
        self._starts = [0, *accumulate(entry["rows"] for entry in entries)]
        self._mapped: dict[int, pa.RecordBatch] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the files itself, rather than receiving copies.
        return self.__dict__ | {"_mapped": {}}

    def value(self, row: int, column: str) -> Any:
        shard = bisect_right(self._starts, row) - 1
        return self._shard(shard).column(column)[row - self._starts[shard]].as_py()

    def image(self, row: int) -> Image.Image:
        return open_image(self.value(row, "image"))

    def column_by_shard(self, column: str) -> Iterator[list[Any]]:
        for shard in range(len(self._paths)):
            yield self._shard(shard).column(column).to_pylist()

    def _shard(self, index: int) -> pa.RecordBatch:
        if index not in self._mapped:
            path = self._paths[index]
            try:
                self._mapped[index] = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
            except (OSError, pa.ArrowInvalid) as error:
                raise CapsightError(
                    f"{path}: this shard is missing or damaged. Run `dvc checkout --force`."
                ) from error
        return self._mapped[index]
