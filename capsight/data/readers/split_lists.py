"""Files such as `train.txt` that list the images of each split, beside data of any format."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from capsight.data.images import has_image_suffix
from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import Location, loose
from capsight.data.io.split_names import Split, split_named
from capsight.data.readers.inventory import Inventory
from capsight.data.samples import Problem, Record, Sample, Source
from capsight.errors import CapsightError, suppress_unless_transient

_NAMES = ("*.txt", "*.lst", "*.list", "*.csv")
_LINES_TRIED, _MOST_LISTS = 20, 40


def with_split_lists(source: Source, inventory: Inventory) -> Source:
    """A source that has splits of its own is left as it is."""
    if source.splits != {"train"} or source.holds_images:
        return source
    root, encoding = inventory.root, inventory.config.encoding
    if inventory.given:
        files = [] if root.fs else root.files(*_NAMES)
    else:
        files = [root / name for name in inventory.names(*_NAMES)]
    named = [file for file in files if split_named(file.stem) and file not in source.files]
    lists = [file for file in named[:_MOST_LISTS] if _is_a_list(file, inventory)]
    whole = [file for file in lists if "trainval" not in loose(file.stem)]
    has_parts = {"train", "val"} <= {split_named(file.stem) for file in whole}
    lists = whole if has_parts else lists
    if not {split_named(file.stem) for file in lists} - {"train"}:
        return source
    listed: dict[str, tuple[Split, str]] = {}
    for file in lists:
        split = split_named(file.stem) or "train"
        for number, name in _lines(file, encoding):
            origin = f"{file}, line {number}"
            if (earlier := listed.setdefault(_key(name), (split, origin)))[0] != split:
                raise CapsightError(
                    f"{origin}: {name} is also listed in {earlier[1]}. Keep each image in one "
                    "split, or move away the lists that you do not mean."
                )
    splits = frozenset(split for split, _ in listed.values())

    def placed(record: Record) -> Record:
        if not isinstance(record, Sample):
            return record
        parts = _key(str(record.image) if isinstance(record.image, Location) else "").split("/")
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        if found := next(filter(None, map(listed.get, (_key(record.key), *ends))), None):
            return record._replace(split=found[0])
        if "train" in splits:
            return Problem(record.origin, f"{record.key} is in no split list", loses_image=False)
        return record

    # A list may be of images that have no labels, as a competition's test set is.
    filled = {r.split for r in map(placed, source.records()) if isinstance(r, Sample)}
    if filled <= {"train"}:
        return source
    return replace(
        source,
        records=lambda: map(placed, source.records()),
        splits=frozenset(filled),
        files=[*source.files, *lists],
    )


def _lines(file: Location, encoding: str | None) -> Iterator[tuple[int, str]]:
    names = ((number, line.strip(' \t,"')) for number, line in numbered_lines(file, encoding))
    return ((number, name.replace("\\", "/")) for number, name in names if name)


def _is_a_list(file: Location, inventory: Inventory) -> bool:
    names: list[str] = []
    with suppress_unless_transient():
        names = [name for _, name in islice(_lines(file, inventory.config.encoding), _LINES_TRIED)]
    images = inventory.config.images
    tree = inventory.tree_of(Location.of(images, inventory.root.base) if images else inventory.root)
    return 2 * sum(bool(tree.matches(name)) for name in names) >= len(names) > 0


def _key(name: str) -> str:
    name = loose(name).removeprefix("./")
    return os.path.splitext(name)[0] if has_image_suffix(name) else name
