"""A packed dataset before it is divided: its images, their facts, and which of them are alike."""

from collections.abc import Callable
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsight.data.audit.copies import copy_labels
from capsight.data.audit.similar_shots import similar_labels
from capsight.data.audit.thumbnails import SIDE
from capsight.data.io.split_names import SPLITS
from capsight.data.prepare.chunks import FACTS
from capsight.data.samples import stable_fraction
from capsight.data.shards import Shards, read_manifest
from capsight.utils.vectors import Rows, Vectors

Embed = Callable[[Shards], Vectors]
"""A function from images to a row of features for each."""


class PackedDataset:
    """Rows are numbered through all the splits that the data gives, in order."""

    def __init__(self, folder: Path, embed: Embed | None = None) -> None:
        self.folder, self.manifest, self.embed = folder, read_manifest(folder), embed
        splits = self.manifest["splits"]
        self.images, self.facts = (Shards(top, list(splits)) for top in (folder, folder / FACTS))
        sizes = [sum(shard["rows"] for shard in shards) for shards in splits.values()]
        self.given: Rows = np.repeat(list(map(SPLITS.index, splits)), sizes)
        """The place in `SPLITS` of the split that the data gives each row."""
        self.digests = _column(self.images, "digest", np.uint64)

    def __len__(self) -> int:
        return len(self.images)

    def fact(self, name: str, dtype: type) -> NDArray[Any]:
        return _column(self.facts, name, dtype)

    def id(self, row: int) -> str:
        return self.facts.value(row, "record_id")

    @cached_property
    def features(self) -> Vectors | None:
        return self.embed(self.images) if self.embed and len(self) else None

    @cached_property
    def copies(self) -> Rows:
        """Labels that copies of one picture share. A blank image is a copy of nothing."""
        rows, labels = np.flatnonzero(~self.fact("is_blank", bool)), np.arange(len(self))
        _, first, inverse = np.unique(self.digests[rows], return_index=True, return_inverse=True)
        labels[rows] = len(self) + copy_labels(rows[first], self._thumbnails)[inverse]
        return labels

    @cached_property
    def similar(self) -> Rows:
        """Labels that similar shots share. Without features, each image has a label to itself."""
        return np.arange(len(self)) if self.features is None else similar_labels(self.features)

    @cached_property
    def stated(self) -> NDArray[np.float64]:
        """Labels that the images of a group in the data share. They are negative outside any."""
        groups = chain.from_iterable(self.facts.column_by_shard("group"))
        labels = (stable_fraction(name) if name else -1 - row for row, name in enumerate(groups))
        return np.fromiter(labels, float, len(self))

    def _thumbnails(self, rows: Rows) -> NDArray[np.uint8]:
        content = b"".join(self.facts.value(row, "thumbnail") for row in rows.tolist())
        return np.frombuffer(content, np.uint8).reshape(-1, SIDE, SIDE, 3)


def _column(shards: Shards, name: str, dtype: type) -> NDArray[Any]:
    return np.fromiter(chain.from_iterable(shards.column_by_shard(name)), dtype, len(shards))
