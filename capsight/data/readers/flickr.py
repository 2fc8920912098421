"""Flickr8k and Flickr30k token files: `IMAGE#N<tab>CAPTION`, with optional lists of splits."""

import re
from collections.abc import Iterator
from pathlib import Path

from capsight.data.readers.locating import image_folder, image_path, visible_files
from capsight.data.samples import Problem, Source
from capsight.errors import CapsightError
from capsight.files import read_text

_LINE = re.compile(r"(?P<image>[^\t]+?)#\d+(?:\s+(?P<caption>[^\t]*))?")
_QUOTED = re.compile(r'"(?! )(?:[^"]|"")*"')
_SPLIT_LISTS = {"train": "*trainImages.txt", "val": "*devImages.txt", "test": "*testImages.txt"}


def token_files(folder: Path) -> list[Path]:
    # Flickr8k ships a lemmatised copy beside the real captions.
    return [p for p in visible_files(folder, "*.token.txt", "*.token") if "lemma" not in p.name]


def read(folder: Path) -> Source:
    path, *others = token_files(folder)
    if others:
        raise CapsightError(
            f"{folder}: both {path.name} and {others[0].name} are token files. Keep one."
        )
    captions, origins = _read_tokens(path)
    subfolders = sorted(child for child in folder.iterdir() if child.is_dir())
    images = image_folder([folder / "images", *subfolders, folder], captions, path)
    splits, listed_at = _read_split_lists(folder)

    source = Source("flickr")
    has_train_list = "train" in splits.values()
    for name, origin in (listed_at | origins).items():
        split = splits.get(name, None if has_train_list else "train")
        if split is None:
            source.problems.append(Problem(origin, f"{name} is in no split list", False))
        elif split != "test":
            texts = captions.get(name, [])
            source.add_captioned(split, name, image_path(images, name), origin, texts)
    return source


def _numbered_lines(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            yield f"{path}, line {number}", "\t".join(map(_unquoted, line.strip().split("\t")))


def _unquoted(cell: str) -> str:
    """Spreadsheets wrap some cells in quotes, and double the quotes inside."""
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _read_tokens(path: Path) -> tuple[dict[str, list[str]], dict[str, str]]:
    captions: dict[str, list[str]] = {}
    origins: dict[str, str] = {}
    for origin, line in _numbered_lines(path):
        match = _LINE.fullmatch(line)
        if not match:
            raise CapsightError(
                f"{origin}: expected IMAGE#NUMBER, a tab, a caption and no more, "
                f"but found {line[:60]!r}. "
                "Correct or remove the line."
            )
        captions.setdefault(match["image"], []).append(match["caption"] or "")
        origins.setdefault(match["image"], origin)
    return captions, origins


def _read_split_lists(folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    splits: dict[str, str] = {}
    origins: dict[str, str] = {}
    for split, pattern in _SPLIT_LISTS.items():
        for path in visible_files(folder, pattern):
            lines = list(_numbered_lines(path))
            if not lines:
                raise CapsightError(f"{path}: this list is empty. Fill it, or remove the file.")
            for origin, name in lines:
                if splits.setdefault(name, split) != split:
                    raise CapsightError(
                        f"{origin}: {name} is also listed in {origins[name]}. "
                        "Keep each image in one split."
                    )
                origins.setdefault(name, origin)
    return splits, origins
