"""The roles of a table's columns, and what a row says by them."""

import math
from dataclasses import dataclass
from typing import Any

from capsight.data.io.cells import (
    Label,
    as_captions,
    as_flag,
    as_labels,
    as_text,
    image_cells,
    is_blank,
)
from capsight.data.io.column_names import VALIDATION_FLAGS, Row, plain
from capsight.data.text.markup import html_as_text, is_html


@dataclass(frozen=True)
class Columns:
    image: str
    split: str | None
    captions: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    corners: tuple[str, ...] = ()
    is_captioned_too: bool = False
    is_doubtful: bool = False
    """Whether the columns were chosen for want of any other."""
    id: str | None = None
    group: str | None = None
    more_images: tuple[str, ...] = ()
    record: str | None = None
    """The column that a row repeats, or leaves blank, to continue the row above."""
    are_flags: bool = False
    """Whether each of `labels` is a class. If not, several give labels as `COLUMN=VALUE`."""
    separators: str = "|;"
    """What stands between the labels in one cell."""
    html: tuple[str, ...] = ()

    @property
    def images(self) -> tuple[str, ...]:
        return (self.image, *self.more_images)

    def __str__(self) -> str:
        roles = {"images": self.images, "captions": self.captions, "labels": self.labels}
        roles["boxes"] = self.corners
        singles = {"splits": self.split, "ids": self.id, "groups": self.group}
        roles |= {role: (column,) for role, column in singles.items() if column}
        said = "; ".join(
            f"{role} in {', '.join(columns[:8])}" for role, columns in roles.items() if columns
        )
        return said + " (a guess: no column has a usual name)" * self.is_doubtful

    @property
    def names(self) -> list[str]:
        named = (*self.images, self.split, *self.captions, *self.labels, *self.corners)
        return list(dict.fromkeys(filter(None, named)))

    def images_of(self, row: Row) -> list[Any]:
        cells = (cell for name in self.images for cell in image_cells(row.get(name)))
        return [cell for cell in cells if not is_blank(cell)]

    def id_of(self, row: Row) -> str | None:
        return as_text(row.get(self.id or "")).strip() or None

    def group_of(self, row: Row) -> str | None:
        """The group's value, or else the id, which a record's several images share."""
        return as_text(row.get(self.group or "")).strip() or self.id_of(row)

    def others_of(self, row: Row) -> dict[str, Any]:
        taken = {*self.names, self.id}
        return {name: self._plain(name, cell) for name, cell in row.items() if name not in taken}

    def captions_of(self, row: Row) -> tuple[str, ...]:
        texts = [self._plain(n, text) for n in self.captions for text in as_captions(row.get(n))]
        # Of caption_1 to caption_5, an image need not fill all.
        return tuple(texts if len(self.captions) == 1 else filter(None, texts))

    def labels_of(self, row: Row) -> list[Label]:
        """Raises ValueError for a box that cannot be read."""
        if self.are_flags:
            if odd := [name for name in self.labels if as_flag(row.get(name)) is None]:
                raise ValueError(f"its {odd[0]} is {as_text(row[odd[0]])[:40]!r}, not 1 or 0")
            return [Label(name) for name in self.labels if as_flag(row.get(name))]
        if len(self.labels) != 1:
            each = ((n, label) for n in self.labels for label in as_labels(row.get(n)))
            return [Label(f"{name}={label.name}") for name, label in each]
        labels = as_labels(row.get(self.labels[0]), self.separators)
        if not (self.corners and labels):
            return labels
        try:
            left, top, right, bottom = edges = [float(as_text(row.get(n))) for n in self.corners]
        except ValueError as error:
            raise ValueError("a box is not four numbers") from error
        if not all(map(math.isfinite, edges)):
            raise ValueError("a box is not four numbers")
        box = [left, top, right - left, bottom - top]
        return [label._replace(box=box, is_relative=max(edges) <= 1) for label in labels]

    def split_of(self, row: Row) -> str:
        cell = row.get(self.split or "")
        if plain(self.split or "") in VALIDATION_FLAGS and (flag := as_flag(cell)) is not None:
            return "val" if flag else "train"
        return as_text(cell)

    def _plain(self, name: str, cell: Any) -> Any:
        is_marked_up = isinstance(cell, str) and (name in self.html or is_html(cell))
        return html_as_text(cell) if is_marked_up else cell
