"""Chooses the columns that hold a table's images, captions or labels, and splits."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Literal

from capsight.config.sections.data import ImagesOnly, SourceConfig
from capsight.data.io.cells import (
    as_captions,
    as_flag,
    as_labels,
    as_text,
    first_image_name,
    is_blank,
    names_an_image,
)
from capsight.data.io.column_names import (
    CAPTION_NAMES,
    GROUP_NAMES,
    ID_NAMES,
    IMAGE_NAMES,
    KEY_NAMES,
    LABEL_NAMES,
    PRODUCT_NAMES,
    SPLIT_NAMES,
    TAG_NAMES,
    VALIDATION_FLAGS,
    Row,
    best_named,
    is_bookkeeping,
    named,
    plain,
    usual_captions,
    without_number,
)
from capsight.data.io.columns import Columns
from capsight.data.io.locations import Location, loose
from capsight.data.io.split_names import split_of_folder
from capsight.data.text.appearance import are_repeated, looks_like, usual_length
from capsight.data.text.markup import are_html
from capsight.errors import CapsightError, suggestion

Wanted = Literal["captions", "labels"] | None
AtHand = Callable[[str], list[Location]]
"""A function from a name to the dataset's files that it could mean."""

# With fewer values, a column called `group` more likely holds classes.
_FEWEST_GROUPS, _LARGEST_MEAN_GROUP = 3, 25
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_LETTER = re.compile(r"[^\W\d_]")
_FURTHER_IMAGES = re.compile("additional|extra|other|gallery|secondary|alternate")
_ROWS_TRIED, _LONGEST_NAME = 12, 200
_RECURRING = 0.6
"""The share of a column's parts that must occur in several different cells, to be tags."""


class NoColumnError(CapsightError):
    """Nothing shows that the table is a dataset."""


class ColumnChooser:
    """Chooses columns by the names given, else by the usual names, else by their content."""

    def __init__(self, rows: Sequence[Row], config: SourceConfig, file: object) -> None:
        self._rows, self._config, self._file = rows, config, file
        self._names = list(dict.fromkeys(name for row in rows for name in row))

    def choose(self, at_hand: AtHand, wanted: Wanted, label: str = "") -> Columns:
        """`label` is a column that the file itself declares to hold labels."""
        columns = self._main_columns(at_hand, wanted, label)
        free = [name for name in self._names if name not in (*columns.captions, *columns.labels)]
        id_column = self._given("id") or self._of_many_values(free, ID_NAMES)
        group = self._given("group") or self._of_many_values(free, GROUP_NAMES)
        self._given_several("label")  # Beside captions too, it must exist.
        more = tuple(self._further_images(columns.image, free))
        html = [n for n in self._names if "html" in plain(n) or are_html(self._texts(n))]
        # A patient's or a scene's rows are related, but each is a record of its own.
        keys = (
            *named(free, PRODUCT_NAMES),
            id_column,
            *best_named(free, KEY_NAMES),
            self._names[0],
        )
        others = (
            columns.image,
            *more,
            columns.split,
            None if named([group or ""], PRODUCT_NAMES) else group,
        )
        record = next(
            (n for n in keys if n in free and n not in others and self._is_varied(n)), None
        )
        return replace(
            columns, id=id_column, group=group, more_images=more, record=record, html=tuple(html)
        )

    def _is_varied(self, name: str) -> bool:
        """Whether each of its values has rows next to each other, as a record's key has."""
        values = [text for row in self._rows if (text := as_text(row.get(name)))]
        runs = len(list(groupby(values)))
        return runs == len(set(values)) and runs * _LARGEST_MEAN_GROUP >= len(values)

    def _further_images(self, image: str, names: list[str]) -> list[str]:
        def is_further(name: str) -> bool:
            is_alike = without_number(name) == without_number(image)
            cells = [row[name] for row in self._rows if not is_blank(row.get(name))]
            is_named = is_alike or _FURTHER_IMAGES.search(plain(name))
            return bool(is_named and (cells or is_alike)) and all(
                names_an_image(cell) or (is_alike and "://" in as_text(cell)) for cell in cells
            )

        return [name for name in names if name != image and is_further(name)]

    def _of_many_values(self, names: list[str], usual: Sequence[set[str]]) -> str | None:
        rows = len(self._rows)
        fewest = min(rows, max(_FEWEST_GROUPS, rows / _LARGEST_MEAN_GROUP))
        found = (name for group in usual for name in named(names, group))
        return next(
            (
                name
                for name in found
                if len({as_text(r.get(name)) for r in self._rows} - {""}) >= fewest
            ),
            None,
        )

    def _main_columns(self, at_hand: AtHand, wanted: Wanted, label: str) -> Columns:
        config, image = self._config, self.image(at_hand)
        if isinstance(config, ImagesOnly):
            return Columns(image, None)
        flags = self._flags([name for name in self._names if plain(name) not in VALIDATION_FLAGS])
        splits = best_named(
            [n for n in self._names if n not in flags], [SPLIT_NAMES, VALIDATION_FLAGS]
        )
        split = self._given("split") or next(iter(splits or self._of_splits()), None)
        others = [name for name in self._names if name not in (image, split, self._given("id"))]
        if not wanted and (config.caption_column or config.label_column):
            wanted = "captions" if config.caption_column else "labels"
        if wanted != "labels" and (
            captions := self._captions([n for n in others if n not in flags])
        ):
            return Columns(image, split, captions)
        stated = () if wanted == "captions" else (label,) if label else self._labels(others)
        if wanted != "captions" and (labels := stated or self._repeated(others)):
            corners = tuple(column for corner in _CORNERS for column in named(others, {corner}))
            corners = corners if len(corners) == len(_CORNERS) else ()
            is_captioned = bool(best_named(others, CAPTION_NAMES) or self._sentences(others))
            return replace(
                Columns(image, split, (), labels, corners, is_captioned, is_doubtful=not stated),
                are_flags=len(labels) > 1 and all(map(self._is_flag, labels)),
                separators=self._separators(labels[0]),
            )
        if wanted == "labels":
            raise NoColumnError(self._unclear([], "label"))
        wordy = [n for n in self._descriptive(others) if _LETTER.search("".join(self._texts(n)))]
        if not wordy and (empty := best_named(others, CAPTION_NAMES)):
            return Columns(image, split, (empty[0],))  # Its later rows may be filled.
        if len(wordy) != 1:
            advice = "" if wordy or wanted else " For labels, give --label-column."
            raise NoColumnError(self._unclear(wordy, "caption") + advice)
        return Columns(image, split, (wordy[0],), is_doubtful=True)

    def image(self, at_hand: AtHand) -> str:
        """The column whose values each name one file at hand outranks any other, such as URLs."""
        if given := self._given("image"):
            return given
        filled = {n: [r[n] for r in self._rows if not is_blank(r.get(n))] for n in self._names}
        holding = [
            n for n, cells in filled.items() if 2 * sum(map(names_an_image, cells)) > len(cells)
        ]
        embedded = [n for n in holding if any(isinstance(c, dict | bytes) for c in filled[n])]
        most = max((len(filled[name]) for name in holding), default=0)
        holding = [name for name in holding if 2 * len(filled[name]) > most]
        found = _first_numbered(
            best_named(embedded or holding or self._names, IMAGE_NAMES) or embedded or holding
        )
        if embedded:
            return self._only(found, "image")

        @cache
        def files_of(name: str) -> frozenset[Location]:
            names = dict.fromkeys(map(first_image_name, filled[name]))
            tried = [text for text in names if name in holding or len(text) < _LONGEST_NAME]
            each = list(map(at_hand, tried[:_ROWS_TRIED]))
            unique = frozenset(files[0] for files in each if len(files) == 1)
            # A price or a class may be some image's number by chance.
            is_meant = name in holding or best_named([name], (*IMAGE_NAMES, *ID_NAMES))
            is_key = len(unique) == len(each) and 2 * len(names) > len(self._rows)
            return unique if is_meant or is_key else frozenset()

        if not (len(found) == 1 and len(files_of(found[0])) == min(_ROWS_TRIED, len(self._rows))):
            # Beside a column of URLs, only an id is likely to name local copies.
            others = [
                n for n in self._names if not holding or best_named([n], (*IMAGE_NAMES, *ID_NAMES))
            ]
            here = list(filter(files_of, holding)) or list(filter(files_of, others))
            most = max((len(files_of(name)) for name in here), default=0)
            here = [name for name in here if 2 * len(files_of(name)) > most]
            here = _first_numbered(best_named(here, (*IMAGE_NAMES, *ID_NAMES)) or here)
            found = (here[:1] if len(set(map(files_of, here))) == 1 else here) or found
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
            if not best_named([name], (*LABEL_NAMES, *CAPTION_NAMES))
            and plain(name) != plain(self._config.label_column or "")
            and all(split_of_folder(as_text(row.get(name))[:40]) for row in self._rows)
        ]

    def _captions(self, others: list[str]) -> tuple[str, ...]:
        if given := self._given_several("caption"):
            return given
        usual = [name for name in others if best_named([without_number(name)], CAPTION_NAMES)]
        filled = {name: sum(not is_blank(r.get(name)) for r in self._rows) for name in usual}
        # A column that is mostly empty gives way to a full one.
        full = [name for name in usual if 2 * filled[name] > max(filled.values())]
        for group in CAPTION_NAMES:
            found = [name for name in full if without_number(name) in group]
            if len(stems := set(map(without_number, found))) == 1:
                return tuple(name for name in usual if without_number(name) in stems)
            if found:
                self._only(found, "caption")
        sentences = self._sentences(others)
        return (self._only(sentences, "caption"),) if sentences else ()

    def _sentences(self, others: list[str]) -> list[str]:
        def holds_sentences(name: str) -> bool:
            length, is_varied = usual_length(texts := self._texts(name)), not are_repeated(texts)
            if best_named([name], LABEL_NAMES):
                return length >= 4 and is_varied
            return length >= 4 or (length >= 3 and is_varied)

        return list(filter(holds_sentences, self._descriptive(others)))

    def _labels(self, others: list[str]) -> tuple[str, ...]:
        if given := self._given_several("label"):
            return given
        filled = [n for n in others if not all(is_blank(row.get(n)) for row in self._rows)]
        if found := best_named(filled, LABEL_NAMES):
            return (self._only(found, "label"),)
        if flags := self._flags(others):
            return tuple(flags)
        tags = [
            n for n in filled if plain(n) in TAG_NAMES or plain(n).endswith(("label", "labels"))
        ]
        return (tags[0],) if len(tags) == 1 and self._has_labels(tags[0]) else ()

    def _has_labels(self, name: str) -> bool:
        try:
            return any(as_labels(row.get(name)) for row in self._rows)
        except ValueError:
            return True

    def _is_flag(self, name: str) -> bool:
        """A stray word does not hide a class: its row is listed as a problem. A 2 is a count."""
        cells = [row[name] for row in self._rows if not is_blank(row.get(name))]
        odd = [cell for cell in cells if as_flag(cell) is None]
        are_counts = any(as_text(cell).replace(".", "").isdecimal() for cell in odd)
        return not are_counts and 4 * len(odd) <= len(cells)

    def _flags(self, names: list[str]) -> list[str]:
        """The columns of yes and no, if there are several. An empty one counts between two."""
        values = {n: {as_flag(row.get(n)) for row in self._rows} for n in names if self._is_flag(n)}
        if len(self._rows) > _FEWEST_GROUPS and len(values) < len(names) - 1:
            values = {name: found for name, found in values.items() if found != {True}}
        filled = [n for n in values if not all(is_blank(row.get(n)) for row in self._rows)]
        if len(filled) < 2 or not any(True in found for found in values.values()):
            return []
        return (flags := list(values))[flags.index(filled[0]) : flags.index(filled[-1]) + 1]

    def _separators(self, name: str) -> str:
        """A comma or a space parts tags only where the parts recur, unlike a class name's words."""
        cells = {
            loose(cell) for row in self._rows if isinstance(cell := row.get(name), str) and cell
        }
        for separator in () if any(set(cell) & set("|;") for cell in cells) else ", ":
            parts = [{part.strip() for part in cell.split(separator)} - {""} for cell in cells]
            counts, sizes = Counter(part for each in parts for part in each), set(map(len, parts))
            recur = sum(count > 1 for count in counts.values()) >= _RECURRING * len(counts)
            are_many = plain(name) in TAG_NAMES or len(counts) < len(cells)
            if (
                max(sizes, default=0) > 1
                and recur
                and (separator == "," or (len(sizes) > 1 and are_many))
            ):
                return f"|;{separator}"
        return "|;"

    def _repeated(self, others: list[str]) -> tuple[str, ...]:
        others = [name for name in others if not is_bookkeeping(name)]
        repeated = [
            name
            for name in others
            if are_repeated(texts := self._texts(name))
            and usual_length(texts) < 4
            and not best_named([name], CAPTION_NAMES)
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
        return [n for n in names if not is_bookkeeping(n) and not looks_like(self._texts(n))]

    def _texts(self, name: str) -> list[str]:
        return [text for row in self._rows for text in as_captions(row.get(name))]

    def _given(self, role: str) -> str | None:
        name = getattr(self._config, f"{role}_column")
        return self._spelled(name, role) if name else None

    def _given_several(self, role: str) -> tuple[str, ...]:
        """Commas part the names, unless a column is called by the whole."""
        if not (given := getattr(self._config, f"{role}_column")):
            return ()
        names = [given] if named(self._names, {plain(given)}) else given.split(",")
        return tuple(dict.fromkeys(self._spelled(name.strip(), role) for name in names))

    def _spelled(self, name: str, role: str) -> str:
        found = [name] if name in self._names else named(self._names, {plain(name)})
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


def _first_numbered(names: list[str]) -> list[str]:
    """The first of a series such as `image_1`, `image_2`; other names are all kept."""
    return names[:1] if len(set(map(without_number, names))) == 1 else names
