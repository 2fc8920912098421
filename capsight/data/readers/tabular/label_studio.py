"""Label Studio's full JSON export. Its CSV and JSON-MIN are plain tables."""

from collections import defaultdict
from itertools import chain, islice
from typing import Any

from capsight.config.sections.data import SourceConfig
from capsight.data.io.cells import names_an_image
from capsight.data.io.column_names import Row, plain
from capsight.data.io.locations import Location
from capsight.data.readers.inventory import Inventory
from capsight.data.readers.request import Request
from capsight.data.readers.tabular.continuation import Rows
from capsight.data.readers.tabular.json_records import JSON_NAMES, json_rows
from capsight.data.readers.tabular.tables import ROWS_LOOKED_AT, table_reader
from capsight.data.samples import Problem


def _results(task: Row) -> list[dict[str, Any]]:
    """What annotators said, and not what a model predicted."""
    done = [
        annotation
        for annotation in _objects(task.get("annotations"))
        if not annotation.get("was_cancelled")
    ]
    results = (result for annotation in done for result in _objects(annotation.get("result")))
    return [result for result in results if isinstance(result.get("value"), dict)]


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _rows(file: Location, request: Request) -> Rows:
    """A column for each field of the labelling interface."""
    config = request.config
    head = list(islice(tasks := _annotated(file, config), ROWS_LOOKED_AT))
    fields = defaultdict[str, set[str]](set)
    for result in (r for task in head if not isinstance(task, Problem) for r in _results(task[1])):
        role = "caption" if result.get("type") == "textarea" else "label"
        fields[role].add(str(result.get("from_name")))
    # The only field of its kind is the one, whatever it is called.
    roles = {min(names): role for role, names in fields.items() if len(names) == 1}
    roles = {
        n: role
        for n, role in roles.items()
        if n not in (config.caption_column, config.label_column)
    }
    for record in chain(head, tasks):
        if isinstance(record, Problem):
            yield record
            continue
        (origin, task), said = record, defaultdict[str, list[Any]](list)
        for result in _results(task):
            name = str(result.get("from_name"))
            said[roles.get(name, name)].append(result["value"])
        data = task["data"].items() if isinstance(task.get("data"), dict) else ()
        asked = (config.image_column, config.caption_column, config.split_column)
        kept = {
            k: v
            for k, v in data
            if names_an_image(v) or k in asked or plain(k) in ("split", "image")
        }
        yield origin, kept | said


def _annotated(file: Location, config: SourceConfig) -> Rows:
    """The other tasks are listed last, so that the first rows show the fields."""
    waiting = []
    for row in json_rows(file, config):
        if isinstance(row, Problem) or _results(row[1]):
            yield row
        else:
            waiting.append(Problem(row[0], "this task has no annotation", loses_image=False))
    yield from waiting


def _may_be(inventory: Inventory, file: Location) -> bool:
    if not inventory.shape(file).is_rows:
        return False
    first = next(json_rows(file, inventory.config), None)
    return bool(
        first and not isinstance(first, Problem) and {"data", "annotations"} <= set(first[1])
    )


READER = table_reader("label_studio", JSON_NAMES, _rows, _may_be)
