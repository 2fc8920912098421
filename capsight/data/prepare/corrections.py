"""The corrections file: rows to drop, reword, regroup or move, with the user's data untouched."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from capsight.data.io.column_names import plain
from capsight.data.io.delimited import Table
from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import Location
from capsight.data.io.split_names import SPLITS
from capsight.data.readers.tabular.grids import rows_by_name
from capsight.data.samples import Problem, Record, Sample, Source
from capsight.errors import CapsightError, printable, suggestion
from capsight.utils.terminal import Report

FEEDBACK = ("right", "wrong")
"""Whether an image answers the query in the value. These apply once the splits are known."""
_ACTIONS = ("drop", "reword", "regroup", "split", "keep", *FEEDBACK)
_HEADINGS = ("id", "action", "value")


class Correction(NamedTuple):
    id: str
    """A record's id, or an image's name."""
    action: str
    value: str
    origin: str = ""


def read_corrections(path: Path) -> list[Correction]:
    file, corrections = Location.of(str(path)), []
    table = Table(file, None, lambda cell: plain(cell) in _HEADINGS, lambda _: False)
    names = list(map(plain, table.header))
    if not {"id", "action"} <= set(names) and any(
        text.strip() for _, text in numbered_lines(file, None)
    ):
        raise CapsightError(f"{path}: its first line must be {','.join(_HEADINGS)}. Add that.")
    for entry in rows_by_name(
        f"{path}, line", names, table.rows() if table.first_rows else (), True
    ):
        if isinstance(entry, Problem):
            raise CapsightError(f"{entry}. Correct that line.")
        origin, cells = entry
        found = Correction(cells["id"], cells["action"].lower(), cells.get("value", ""), origin)
        if fault := _fault(found):
            raise CapsightError(printable(f"{origin}: {fault}"))
        corrections.append(found)
    return corrections


def _fault(correction: Correction) -> str:
    name, action, value, _ = correction
    if action not in _ACTIONS:
        return f"there is no action {action[:40]!r}. {suggestion(action, _ACTIONS)}"
    if not name:
        return "its id is empty. Give a row's id, or an image's name."
    if action == "split" and value not in SPLITS:
        return f"the split is {value[:40]!r}. Give train, val or test."
    return (
        ""
        if value or action in ("drop", "keep")
        else f"{action} needs a value. Give it in the third column."
    )


def corrections_text(corrections: Iterable[Correction]) -> str:
    """The corrections as CSV. A space before a cell keeps a spreadsheet from computing it."""
    rows = (
        [f" {cell}" if cell.startswith(tuple("=+-@")) else cell for cell in row[:3]]
        for row in corrections
    )
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([_HEADINGS, *rows])
    return text.getvalue()


def corrected(source: Source, corrections: Sequence[Correction], report: Report) -> Source:
    """The source after `drop`, `reword` and `regroup`. A correction that fits no row is listed."""
    by_id = defaultdict[str, list[Correction]](list)
    corrections = [found for found in corrections if found.action not in (*FEEDBACK, "keep")]
    for correction in corrections:
        if correction.action == "reword" and source.kind != "captions":
            raise CapsightError(f"{correction.origin}: this data has no captions. Drop the row.")
        by_id[correction.id].append(correction)

    def records() -> Iterator[Record]:
        unused = dict.fromkeys(corrections)
        for record in source.records():
            if isinstance(record, Problem):
                yield record
                continue
            names = dict.fromkeys((record.record_id, record.key))
            captions = ["", *map(str.strip, record.captions)]
            named = (found for name in names for found in by_id.get(name, ()))
            fitting = [c for c in named if c.action != "drop" or c.value in captions]
            for correction in fitting:
                unused.pop(correction, None)
            if sample := _applied(record, fitting) if fitting else record:
                yield sample
        if first := next(iter(unused), None):
            report(f"warning: {len(unused):,} corrections fit no row, such as {first.origin}.")
        for name, action, value, origin in unused:
            caption = f" with the caption {value!r}" if action == "drop" and value else ""
            yield Problem(
                origin, f"no row has the id {name}{caption}, so nothing was corrected", False
            )

    return replace(source, records=records) if corrections else source


def _applied(sample: Sample, corrections: list[Correction]) -> Sample | None:
    values = {action: [c.value for c in corrections if c.action == action] for action in _ACTIONS}
    kept = [text for text in sample.captions if text.strip() not in values["drop"]]
    # Beside the drop of one caption, a rewording takes the place of that one alone.
    captions = (*(kept if values["drop"] or not values["reword"] else ()), *values["reword"])
    if "" in values["drop"] or (values["drop"] and not captions):
        return None
    return sample._replace(captions=captions, group=[sample.group, *values["regroup"]][-1])
