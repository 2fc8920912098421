"""Which of a table's columns hold the image, the captions or the labels, and the split."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from capsight.config.sections.data import ImagesOnly, SourceConfig
from capsight.data.io.cells import (
    Label,
    as_captions,
    as_labels,
    as_text,
    image_name,
    names_an_image,
)
from capsight.data.io.split_names import split_of_folder
from capsight.data.text.appearance import are_repeated, looks_like, usual_length
from capsight.errors import CapsightError, suggestion

Row = Mapping[str, Any]
Wanted = Literal["captions", "labels"] | None

# Without case, spaces or punctuation. An earlier group outranks a later one.
_IMAGE_NAMES = (
    {"filepath", "imagepath", "imgpath", "path"},
    {"image", "img", "filename", "imagename", "imagefile", "imagefilename", "imgname", "file"},
    {"photo", "picture", "jpg", "png", "url", "imageurl"},
    {"imageid", "imgid"},
    {"id", "key", "name"},
)
_CAPTION_NAMES = (
    {"caption", "captions"},
    {"text", "texts", "txt", "sentence", "sentences", "description", "descriptions"},
    {"title", "alt", "alttext", "comment", "prompt", "raw"},
    {"conversations", "conversation", "messages"},
)
_LABEL_NAMES = (
    {"labelname", "classname", "categoryname"},
    {"label", "labels"},
    {"class", "classes", "category", "categories", "choice", "cls"},
    {"target", "labelid", "classid", "categoryid"},
    {"species", "breed", "diagnosis", "dx"},
)
_SPLIT_NAMES, _VALIDATION_FLAGS = {"split", "subset", "set", "partition"}, {"isvalid", "isval"}
_ID_NAMES = (
    {"id", "uid", "uuid"},
    {"sku", "productid", "itemid", "objectid", "recordid", "articleid", "assetid"},
    {"imageid", "imgid", "photoid"},
)
_GROUP_NAMES = (
    {"group", "groupid", "itemgroupid"},
    {"patient", "patientid", "subjectid", "personid", "lesionid", "studyid", "caseid"},
    {"productid", "listingid", "parentid", "handle"},
    {"sessionid", "sceneid", "videoid", "sequenceid", "burstid"},
)
# With fewer values, a column called `group` more likely holds classes.
_FEWEST_GROUPS, _LARGEST_MEAN_GROUP = 3, 25
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
# A column with one of these words is about the file or its making, and not about the picture.
_BOOKKEEPING = re.compile(
    r"\b(id|uuid|key|index|author|photographer|credits?|creator|owner|artist|licen[cs]e|copyright"
    r"|attribution|source|url|link|date|time|created|updated|annotator|user|status|error|hash|md5"
    r"|sha256|exif|camera|width|height|size|fold|format)\b"
)
_LETTER = re.compile(r"[^\W\d_]")
_ROWS_TRIED = 12


class NoColumnError(CapsightError):
    """Nothing shows that the table is a dataset."""


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def heads_a_column(cell: str, config: SourceConfig) -> bool:
    named = (config.image_column, config.caption_column, config.label_column)
    groups = (
        {plain(name) for name in named if name},
        *_IMAGE_NAMES,
        *_CAPTION_NAMES,
        *_LABEL_NAMES,
    )
    return any(plain(cell) in names for names in groups)


def usual_captions(record: Row, config: SourceConfig) -> list[str]:
    """The captions of a record that stands alone, such as the JSON beside an image."""
    return as_captions(_usual(record, config.caption_column, _CAPTION_NAMES))


def usual_labels(record: Row, config: SourceConfig) -> list[Label]:
    return as_labels(_usual(record, config.label_column, _LABEL_NAMES))


def _usual(record: Row, given: str | None, groups: Sequence[set[str]]) -> list[Any]:
    names = _best_named(list(record), [{plain(given)}] if given else groups)
    return [record[name] for name in names[:1]]


@dataclass(frozen=True)
class Columns:
    image: str
    split: str | None
    captions: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    """Several are a column of 0 and 1 for each class."""
    corners: tuple[str, ...] = ()
    is_captioned_too: bool = False
    is_doubtful: bool = False
    """Whether the columns were chosen for want of any other."""
    id: str | None = None
    group: str | None = None

    def __str__(self) -> str:
        roles = {"images": (self.image,), "captions": self.captions, "labels": self.labels}
        roles |= {
            "boxes": self.corners,
        }
        singles = {"splits": self.split, "ids": self.id, "groups": self.group}
        roles |= {role: (column,) for role, column in singles.items() if column}
        said = "; ".join(
            f"{role} in {', '.join(columns[:8])}" for role, columns in roles.items() if columns
        )
        return said + " (a guess: no column has a usual name)" * self.is_doubtful

    @property
    def names(self) -> list[str]:
        named = (self.image, self.split, *self.captions, *self.labels, *self.corners)
        return list(dict.fromkeys(filter(None, named)))

    def id_of(self, row: Row) -> str | None:
        return as_text(row.get(self.id or "")).strip() or None

    def group_of(self, row: Row) -> str | None:
        """The group's value, or else the id, which a record's several images share."""
        return as_text(row.get(self.group or "")).strip() or self.id_of(row)

    def others_of(self, row: Row) -> dict[str, Any]:
        taken = {*self.names, self.id}
        return {name: cell for name, cell in row.items() if name not in taken}

    def captions_of(self, row: Row) -> tuple[str, ...]:
        texts = [text for name in self.captions for text in as_captions(row.get(name))]
        # Of caption_1 to caption_5, an image need not fill all.
        return tuple(texts if len(self.captions) == 1 else filter(None, texts))

    def labels_of(self, row: Row) -> list[Label]:
        """Raises ValueError for a box that cannot be read."""
        if len(self.labels) != 1:
            return [Label(name) for name in self.labels if _flag(row.get(name))]
        labels = as_labels(row.get(self.labels[0]))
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
        if plain(self.split or "") in _VALIDATION_FLAGS and (flag := _flag(cell)) is not None:
            return "val" if flag else "train"
        return as_text(cell)


def _flag(cell: Any) -> bool | None:
    text = as_text(cell).strip().lower().removesuffix(".0")
    return {"1": True, "true": True, "0": False, "false": False}.get(text)


class ColumnChooser:
    """Chooses columns by the names given, else by the usual names, else by their content."""

    def __init__(self, rows: Sequence[Row], config: SourceConfig, file: object) -> None:
        self._rows, self._config, self._file = rows, config, file
        self._names = list(dict.fromkeys(name for row in rows for name in row))

    def choose(self, is_at_hand: Callable[[str], bool], wanted: Wanted, label: str = "") -> Columns:
        """`label` is a column that the file itself declares to hold labels."""
        columns = self._main_columns(is_at_hand, wanted, label)
        free = [name for name in self._names if name not in (*columns.captions, *columns.labels)]
        id_column = self._given("id") or self._of_many_values(free, _ID_NAMES)
        group = self._given("group") or self._of_many_values(free, _GROUP_NAMES)
        return replace(columns, id=id_column, group=group)

    def _of_many_values(self, names: list[str], usual: Sequence[set[str]]) -> str | None:
        rows = len(self._rows)
        fewest = min(rows, max(_FEWEST_GROUPS, rows / _LARGEST_MEAN_GROUP))
        found = (name for group in usual for name in _named(names, group))
        return next(
            (
                name
                for name in found
                if len({as_text(r.get(name)) for r in self._rows} - {""}) >= fewest
            ),
            None,
        )

    def _main_columns(
        self, is_at_hand: Callable[[str], bool], wanted: Wanted, label: str
    ) -> Columns:
        config, image = self._config, self.image(is_at_hand)
        if isinstance(config, ImagesOnly):
            return Columns(image, None)
        split = self._given("split") or next(
            iter(_best_named(self._names, [_SPLIT_NAMES, _VALIDATION_FLAGS]) or self._of_splits()),
            None,
        )
        others = [name for name in self._names if name not in (image, split, self._given("id"))]
        if not wanted and (config.caption_column or config.label_column):
            wanted = "captions" if config.caption_column else "labels"
        if wanted != "labels" and (captions := self._captions(others)):
            return Columns(image, split, captions)
        stated = () if wanted == "captions" else (label,) if label else self._labels(others)
        if wanted != "captions" and (labels := stated or self._repeated(others)):
            corners = tuple(column for corner in _CORNERS for column in _named(others, {corner}))
            corners = corners if len(corners) == len(_CORNERS) else ()
            is_captioned = bool(_best_named(others, _CAPTION_NAMES) or self._sentences(others))
            return Columns(image, split, (), labels, corners, is_captioned, is_doubtful=not stated)
        if wanted == "labels":
            raise NoColumnError(self._unclear([], "label"))
        wordy = [n for n in self._descriptive(others) if _LETTER.search("".join(self._texts(n)))]
        if len(wordy) != 1:
            advice = "" if wordy or wanted else " For labels, give --label-column."
            raise NoColumnError(self._unclear(wordy, "caption") + advice)
        return Columns(image, split, (wordy[0],), is_doubtful=True)

    def image(self, is_at_hand: Callable[[str], bool]) -> str:
        """A column whose files are at hand outranks the URLs that they once came from."""
        if given := self._given("image"):
            return given
        rows, names = self._rows, self._names
        holding = [n for n in names if 2 * sum(names_an_image(r.get(n)) for r in rows) > len(rows)]
        embedded = [n for n in holding if any(isinstance(r.get(n), dict | bytes) for r in rows)]
        found = _best_named(embedded or holding or names, _IMAGE_NAMES) or embedded or holding

        def lies_here(name: str) -> bool:
            return any(is_at_hand(image_name(row.get(name))) for row in rows[:_ROWS_TRIED])

        others = [n for n in names if n in holding or _best_named([n], _IMAGE_NAMES)]
        if not embedded and len(others) > 1 and not (len(found) == 1 and lies_here(found[0])):
            here = list(filter(lies_here, others))
            here = [name for name in here if name in holding] or here
            found = _best_named(here, _IMAGE_NAMES) or here or found
        if not found:
            raise NoColumnError(self._unclear([], "image"))
        return self._only(found, "image")

    def has_usual_captions(self) -> bool:
        return any(usual_captions(row, self._config) for row in self._rows[:1])

    def _of_splits(self) -> list[str]:
        """Columns of any name that hold splits and nothing else. A label may be a train."""
        return [
            name
            for name in self._names
            if not _best_named([name], (*_LABEL_NAMES, *_CAPTION_NAMES))
            and plain(name) != plain(self._config.label_column or "")
            and all(split_of_folder(as_text(row.get(name))[:40]) for row in self._rows)
        ]

    def _captions(self, others: list[str]) -> tuple[str, ...]:
        if given := self._given("caption"):
            return (given,)
        for group in _CAPTION_NAMES:
            numbered = [name for name in others if plain(name).rstrip("0123456789") in group]
            if len({plain(name).rstrip("0123456789") for name in numbered}) == 1:
                return tuple(numbered)
            if numbered:
                self._only(numbered, "caption")
        sentences = self._sentences(others)
        return (self._only(sentences, "caption"),) if sentences else ()

    def _sentences(self, others: list[str]) -> list[str]:
        def holds_sentences(name: str) -> bool:
            length, is_varied = usual_length(texts := self._texts(name)), not are_repeated(texts)
            if _best_named([name], _LABEL_NAMES):
                return length >= 4 and is_varied
            return length >= 4 or (length >= 3 and is_varied)

        return list(filter(holds_sentences, self._descriptive(others)))

    def _labels(self, others: list[str]) -> tuple[str, ...]:
        if given := self._given("label"):
            return (given,)
        if named := _best_named(others, _LABEL_NAMES):
            return (self._only(named, "label"),)
        others = [name for name in others if not _is_bookkeeping(name)]
        if len(others) > 1 and all(_flag(r.get(n)) is not None for r in self._rows for n in others):
            return tuple(others)
        return ()

    def _repeated(self, others: list[str]) -> tuple[str, ...]:
        others = [name for name in others if not _is_bookkeeping(name)]
        repeated = [
            name
            for name in others
            if are_repeated(texts := self._texts(name))
            and usual_length(texts) < 4
            and not _best_named([name], _CAPTION_NAMES)
            and (
                looks_like(texts) in (None, "ids")
                # Whole numbers could be anything, unless the table holds nothing else.
                or (len(others) == 1 and "".join(texts).isdecimal())
            )
        ]
        if len(repeated) > 1:
            raise NoColumnError(self._unclear(repeated, "label"))
        return tuple(repeated)

    def _descriptive(self, names: list[str]) -> list[str]:
        return [n for n in names if not _is_bookkeeping(n) and not looks_like(self._texts(n))]

    def _texts(self, name: str) -> list[str]:
        return [text for row in self._rows for text in as_captions(row.get(name))]

    def _given(self, role: str) -> str | None:
        if not (name := getattr(self._config, f"{role}_column")):
            return None
        found = [name] if name in self._names else _named(self._names, {plain(name)})
        if not found:
            hint = suggestion(name, self._names)
            raise NoColumnError(f"{self._file}: there is no column {name}. {hint}")
        return self._only(found, role)

    def _only(self, found: list[str], role: str) -> str:
        if len(found) != 1:
            raise CapsightError(self._unclear(found, role))
        return found[0]

    def _unclear(self, found: list[str], role: str) -> str:
        state = f"could be in {' or '.join(found)}"
        state = state if found else f"is in none of {', '.join(self._names[:40])}"
        return (
            f"{self._file}: the {role} {state}. Name its column with --{role}-column, "
            f"or in data.{role}_column."
        )


def _is_bookkeeping(name: str) -> bool:
    words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return _BOOKKEEPING.search(words) is not None


def _named(names: Sequence[str], group: set[str]) -> list[str]:
    return [name for name in names if plain(name) in group]


def _best_named(names: Sequence[str], groups: Sequence[set[str]]) -> list[str]:
    return next((found for group in groups if (found := _named(names, group))), [])
