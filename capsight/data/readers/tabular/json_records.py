"""Records in JSON: one on each line, in a list, or under the names of their images."""

from collections.abc import Iterator
from typing import Any

from capsight.config.sections.data import SourceConfig
from capsight.data.images import has_image_suffix
from capsight.data.io.cells import names_an_image
from capsight.data.io.column_names import usual_captions
from capsight.data.io.delimited import CODE_FENCE
from capsight.data.io.json_files import JsonFile, parse_record
from capsight.data.io.json_shapes import FEW_KEYS, has_a_record_on_each_line, is_a_list
from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import Location
from capsight.data.io.split_names import split_named
from capsight.data.readers.inventory import Inventory
from capsight.data.readers.request import Request
from capsight.data.readers.tabular.continuation import Rows
from capsight.data.readers.tabular.tables import table_reader
from capsight.data.samples import Problem
from capsight.errors import CapsightError

JSON_NAMES = ("*.json", "*.json.gz")
_FIFTYONE_KEYS = {"classes", "labels"}


def json_rows(file: Location, config: SourceConfig) -> Rows:
    is_list = is_a_list(file, config.encoding)
    if is_list or (file.suffix == ".json" and not has_a_record_on_each_line(file, config.encoding)):
        document = JsonFile(file, config.encoding)
        for key in [""] if is_list else _lists_of_records(document, config):
            split = {"split": key} if split_named(key) else {}
            for index, item in enumerate(document.items(key)):
                origin = f"{file}, {key}.{index}" if key else f"{file}, item {index}"
                yield _object(origin, split | item if isinstance(item, dict) else item)
        return
    for number, line in numbered_lines(file, config.encoding):
        origin = f"{file}, line {number}"
        try:
            if line.strip() and not line.lstrip().startswith((CODE_FENCE, "#", "//")):
                yield _object(origin, parse_record(line.rstrip(", \t"), origin))
        except CapsightError as error:
            yield Problem.of(origin, error)


def _lists_of_records(document: JsonFile, config: SourceConfig) -> Iterator[str]:
    """The keys of the lists, as in `{"train": [...], "test": [...]}`, that say most of images."""

    def rank(key: str) -> int:
        first = document.first(key)
        return 2 * bool(usual_captions(first, config)) + any(map(names_an_image, first.values()))

    ranks = {key: rank(key) for key in document.first_keys()[:FEW_KEYS]}
    if best := max(ranks.values(), default=0):
        yield from (key for key in ranks if ranks[key] == best)
        # Finding the other keys of a large file takes a pass, so it waits until they are needed.
        yield from (key for key in document.all_keys() if key not in ranks and rank(key) == best)


def _object(origin: str, item: Any) -> tuple[str, dict[str, Any]] | Problem:
    return (origin, item) if isinstance(item, dict) else Problem(origin, "it is not a JSON object")


def _may_be_records(inventory: Inventory, file: Location) -> bool:
    if file.suffix != ".json":
        return True
    shape = inventory.shape(file)
    is_coco_like = shape.format or ("id" in shape.image and "annotations" in shape.keys)
    has_sections = 0 < len(shape.keys) <= FEW_KEYS and not any(map(has_image_suffix, shape.keys))
    return shape.is_rows or (has_sections and not is_coco_like)


def _keyed_rows(file: Location, request: Request) -> Rows:
    document = JsonFile(file, request.config.encoding)
    keys = document.first_keys()
    if "labels" in keys and set(keys) <= _FIFTYONE_KEYS:
        pairs = _fiftyone_labels(document)
    else:
        pairs = document.pairs("") if len(keys) > FEW_KEYS else _unwrapped(dict(document.pairs("")))
    for key, value in pairs:
        fields = value if isinstance(value, dict) else {"value": value}
        yield f"{file}, {key[:200]}", {"image" if has_image_suffix(key) else "key": key} | fields


def _fiftyone_labels(document: JsonFile) -> Iterator[tuple[str, Any]]:
    """FiftyOne's labels are names, or places in `classes`."""
    classes = dict(enumerate(document.items("classes")))
    for key, value in document.pairs("labels"):
        each = value if isinstance(value, list) else [value]
        names = [item.get("label") if isinstance(item, dict) else item for item in each]
        yield (
            key,
            {
                "label": [
                    classes.get(name, name) if isinstance(name, int) else name for name in names
                ]
            },
        )


def _unwrapped(sections: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A few keys may be a table's columns, as pandas writes them, or hold the real keys."""
    columns = {
        name: {str(row): cell for row, cell in enumerate(section)}
        if isinstance(section, list)
        else section
        for name, section in sections.items()
        if isinstance(section, list | dict) and section and not has_image_suffix(name)
    }
    for cells_by_row in columns.values():
        if all(isinstance(cell, str) and names_an_image(cell) for cell in cells_by_row.values()):
            return (
                (row, {name: c.get(row) for name, c in columns.items()}) for row in cells_by_row
            )
        if all(map(has_image_suffix, cells_by_row)):
            return iter(cells_by_row.items())
    return iter(sections.items())


def _may_be_keyed(inventory: Inventory, file: Location) -> bool:
    shape = inventory.shape(file)
    return bool(shape.keys) and not (shape.image or shape.annotation)


JSONL_READER = table_reader(
    "jsonl",
    ("*.jsonl", "*.ndjson", "*.jsonl.gz", *JSON_NAMES),
    lambda file, request: json_rows(file, request.config),
    _may_be_records,
)
KEYED_READER = table_reader("keyed_json", JSON_NAMES, _keyed_rows, _may_be_keyed)
