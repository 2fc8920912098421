"""The files that look like annotations, but that a reading leaves out."""

from collections import defaultdict
from collections.abc import Iterator

from capsight.data.io.locations import Location, matching
from capsight.data.io.tars import TAR_NAMES
from capsight.data.readers.inventory import ONE_PER_IMAGE, Folder, Inventory

_TABLES = ("csv", "tsv", "jsonl", "ndjson", "parquet", "xlsx", "xls", "ods", "token", "mat", "h5")
_ANNOTATION = matching(
    *(f"*.{suffix}{packed}" for suffix in _TABLES for packed in ("", ".gz")),
    *(f"*{suffix}" for suffix in ONE_PER_IMAGE),
    *TAR_NAMES,
)
_ABOUT_THE_DATASET = matching("readme*", "licen[cs]e*", "requirements.txt", "*_stats.json")
_MOST_NAMED_ALIKE = 4


def unused_files(inventory: Inventory, read: list[Location], uses: tuple[str, ...]) -> list[str]:
    """Beside a given file, only those of its own suffix: they may be its other splits."""
    root, folders, looks_alike = inventory.root, inventory.folders, _ANNOTATION
    if inventory.given:
        folders = {} if root.fs else {"": Folder.of(root.listing()[1])}
        looks_alike = matching(f"*{inventory.given[0].suffix or '.'}")
    is_used, files = matching(*uses or ("/",)), set(read)
    by_suffix = defaultdict[str, list[tuple[str, int]]](list)
    for prefix, folder in folders.items():
        counted = {f"*{suffix}": count for suffix, count in folder.per_image.items()}
        for name, count in (dict.fromkeys(folder.files, 1) | counted).items():
            is_left = not (is_used(name) or _ABOUT_THE_DATASET(name))
            if is_left and looks_alike(name) and (file := root / (prefix + name)) not in files:
                fault = " (it cannot be read)" if file in inventory.faults else ""
                by_suffix[name.rpartition(".")[2]].append((prefix + name + fault, count))
    return [line for found in by_suffix.values() for line in _lines(found)]


def _lines(found: list[tuple[str, int]]) -> Iterator[str]:
    for name, count in found[:_MOST_NAMED_ALIKE]:
        yield f"{name} ({count:,} files)" if count > 1 else name
    if rest := sum(count for _, count in found[_MOST_NAMED_ALIKE:]):
        yield f"{rest:,} more like them"
