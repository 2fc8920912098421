"""The splits that the names of files, folders and cells stand for."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Literal

from capsight.errors import CapsightError

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "minival", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(r"[a-z]+|[A-Z]+(?![a-z])|[A-Z][a-z]+")
_FILLER = "(?:set|data|images?|imgs?|photos|pictures|files|split|seg|obj){0,3}"
_FOLDER = re.compile(f"{_FILLER}({'|'.join(_WORDS)}){_FILLER}")


def split_named(name: str) -> Split | None:
    """The split in a name such as `captions_val2017`, but not in `festival`."""
    found = {_WORDS.get(word.lower()) for word in _WORD.findall(name)}
    return next(
        (split for split in ("train", "test", "val") if split in found), split_of_folder(name)
    )


def without_split(name: str) -> str:
    return _WORD.sub(lambda word: "" if word[0].lower() in _WORDS else word[0], name)


def split_of_folder(name: str) -> Split | None:
    """The split that a whole name means: `training_set` or `val2017`, but not `train_station`."""
    found = _FOLDER.fullmatch(re.sub(r"[\W\d_]", "", name.lower()))
    return _WORDS[found[1]] if found else None


def split_in_path(folders: Iterable[str]) -> Split | None:
    return next(filter(None, map(split_of_folder, folders)), None)


def split_in_cell(cell: str, default: Split, origin: str) -> Split:
    split = split_named(cell) if cell else default
    if split is None:
        raise CapsightError(
            f"{origin}: the split is {cell[:40]!r}, not train, val or test. Correct it, or "
            "rename the column if it holds something else."
        )
    return split


def sibling_splits(names: Iterable[str]) -> dict[str, Split]:
    """The splits of sibling folders, such as `signs_train` and `signs_test`. One is train."""
    alike = defaultdict[str, dict[str, Split]](dict)
    for name in names:
        if split := split_named(name):
            rest = (
                "" if split_of_folder(name) else re.sub(r"[\W_]", "", without_split(name).lower())
            )
            alike[rest][name] = split
    return {
        name: split
        for rest, splits in alike.items()
        if "train" in splits.values() and (not rest or len(set(splits.values())) > 1)
        for name, split in splits.items()
    }


def split_depths(paths: Collection[tuple[str, ...]]) -> dict[tuple[str, ...], int]:
    """Where a path has a split's folder: the first that is one by `sibling_splits`."""
    siblings = defaultdict[tuple[str, ...], set[str]](set)
    for path in paths:
        for depth, name in enumerate(path):
            siblings[path[:depth]].add(name)
    splits = {above: sibling_splits(names) for above, names in siblings.items()}
    return {
        path: depth
        for path in paths
        for depth, name in reversed(list(enumerate(path)))
        if name in splits[path[:depth]]
    }


def are_splits(names: Collection[str]) -> bool:
    return len(names) > 1 and (
        all(map(split_of_folder, names)) or set(names) == set(sibling_splits(names))
    )


def folder_splits(prefixes: Iterable[str]) -> dict[str, Split | None]:
    """The splits of folders such as `images/val/`. Only nested ones need a training sibling."""
    paths = {prefix: tuple(prefix.split("/")) for prefix in prefixes}
    depths = split_depths(paths.values())
    return {
        prefix: split_named(path[depths[path]]) if path in depths else split_of_folder(path[0])
        for prefix, path in paths.items()
    }
