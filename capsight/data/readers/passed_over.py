"""Refuses a reading that would pass over what describes the images, or an option that was given."""

import re
from collections import Counter
from itertools import islice

from capsight.config.sections.data import SourceConfig
from capsight.data.io.column_names import IMAGE_NAMES, best_named, is_bookkeeping
from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import Location, matching
from capsight.data.readers.inventory import Inventory
from capsight.data.readers.tabular.tables import BESIDE_THE_POINT
from capsight.errors import CapsightError, suppress_unless_transient
from capsight.plugins import READERS

_TABLES = ("csv", "xlsx", "jsonl", "keyed_json", "label_studio", "parquet")
_READ_BY = {
    **dict.fromkeys(("image_column", "split_column", "id_column", "group_column"), _TABLES),
    "caption_column": (*_TABLES, "sidecars", "webdataset", "xmp"),
    "label_column": (*_TABLES, "sidecars", "webdataset"),
    "sheet": ("xlsx",),
}
_TEXT = ("csv", "tsv", "txt", "json", "jsonl", "ndjson", "xml", "yaml", "yml", "lst", "dat", "tab")
_UNREADABLE = matching("*.xls", "*.ods")
_ABOUT_THE_FILES = matching("readme*", "*md5*", "*sha*sum*", "*checksum*", "*.log")
_WORD = re.compile(r"""[^\s,;|"'<>=:\[\]{}]+""")
_CELL_END = re.compile(r'[,;|\t"]')
_FILES_TRIED, _LINES_TRIED, _WORDS_TRIED, _ENOUGH_NAMED = 48, 200, 3000, 20
_WITH_FOLDERS = "If the folders are the classes, give --format class_folders."


def unused_option(format: str, config: SourceConfig) -> str | None:
    """An option for columns that this format does not read. A plug-in may read any."""
    given = (option for option in _READ_BY if getattr(config, option))
    unused = (option for option in given if format not in _READ_BY[option])
    return None if READERS.package_of(format) else next(unused, None)


def unused_option_error(option: str, format: str, inventory: Inventory) -> CapsightError:
    return CapsightError(
        f"--{option.replace('_', '-')} {getattr(inventory.config, option)} would go unused: "
        f"{(inventory.given or [inventory.root])[0]} is read as {format}, which has no such "
        f"{option.rpartition('_')[2]}. Give the table itself, or unset data.{option}."
    )


def check_nothing_describes(inventory: Inventory, read: list[Location]) -> None:
    """Call this before folders are taken for classes."""
    root, folders = inventory.root, inventory.folders
    beside = sum((folder.per_image for folder in folders.values() if folder.images), Counter[str]())
    for suffix, count in beside.most_common(1):
        if 2 * count >= inventory.images:
            raise CapsightError(
                f"{root}: {count:,} images have a {suffix} file beside them, in which no captions "
                "or labels were found. If those are JSON, name the key with --caption-column or "
                f"--label-column. {_WITH_FOLDERS}"
            )
    stems = {file.stem for file in read}  # The same list may also come as JSON.
    for name in inventory.names(*(f"*.{suffix}" for suffix in _TEXT), "*.xls", "*.ods")[
        :_FILES_TRIED
    ]:
        file = root / name
        if file.stem in stems or BESIDE_THE_POINT(file.name) or _ABOUT_THE_FILES(file.name):
            continue
        if _UNREADABLE(file.name):
            raise CapsightError(
                f"{file} may describe the images. Save it as .xlsx. {_WITH_FOLDERS}"
            )
        if _describes_images(file, inventory):
            raise CapsightError(
                f"{file} names the images, but no captions or labels were found in it. Give that "
                f"file as the data, with --label-column or --caption-column. {_WITH_FOLDERS}"
            )


def _describes_images(file: Location, inventory: Inventory) -> bool:
    """Whether it names many of them, and says more of them than who made them and when."""
    lines: list[str] = []
    with suppress_unless_transient():
        first = islice(numbered_lines(file, inventory.config.encoding), _LINES_TRIED)
        lines = [text for _, text in first]
    if not lines:
        return False
    headings = list(filter(None, _CELL_END.split(lines[0][:1000])))
    if len(headings) > 1 and all(
        is_bookkeeping(n) or best_named([n], IMAGE_NAMES) for n in headings
    ):
        return False
    tree = inventory.tree_of(inventory.root)
    lines = [line.replace("\\", "/") for line in lines if not tree.matches(line.strip())]
    cells = (text.strip() for line in lines for text in _CELL_END.split(line[:100_000]))
    words = (word for text in cells for word in dict.fromkeys([text, *_WORD.findall(text)]))
    # An absolute path is from another machine, and a small number is in any file.
    names = {re.sub(r"^(\w*:)?/.*/", "", w) for w in islice(filter(None, words), _WORDS_TRIED)}
    named = [n for n in names if (len(n) > 4 or not n.isdecimal()) and tree.matches(n)]
    return len(named) >= max(2, min(_ENOUGH_NAMED, inventory.images / 4))
