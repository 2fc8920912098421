"""Flickr8k and Flickr30k token files: `IMAGE#N<tab>CAPTION`, with optional lists of splits."""

import re
from collections.abc import Iterator
from itertools import chain

from capsight.data.io.delimited import split_rows
from capsight.data.io.groups import Groups
from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import Location
from capsight.data.io.split_names import Split
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.request import Reader, Request, joined
from capsight.data.samples import Problem, Record, Sample, Source
from capsight.errors import CapsightError
from capsight.utils.limits import MAX_CAPTION_CHARACTERS

NAMES = ("*.token.txt", "*.token")
_LINE = re.compile(
    r'\s*"?(?P<image>[^\t]+?)#\d+"?(?: *(?P<separator>[\t,;|])| +|$)(?P<rest>(?s:.*))'
)
_LONGEST_TITLE = 10
_SPLIT_LISTS: dict[Split, str] = {
    "train": "*trainImages.txt",
    "val": "*devImages.txt",
    "test": "*testImages.txt",
}

_Entry = tuple[str, Split | None, str]
"""A line's origin, and the split that it lists an image in, or else a caption."""


def claims(inventory: Inventory) -> Iterator[Claim]:
    finding = Finding(Evidence.CAPTIONS, "it has a token file")
    # Flickr8k ships a lemmatised copy beside the real captions.
    return inventory.claims(
        NAMES, lambda file: finding if inventory.given or "lemma" not in file.name else None
    )


def read(request: Request) -> Source:
    encoding, first = request.config.encoding, request.files[0]
    lists = [(s, file) for s, name in _SPLIT_LISTS.items() for file in first.parent.files(name)]
    listed = (entry for split, file in lists for entry in _listed(file, split, encoding))
    captions = (entry for file in request.files for entry in _captions(file, encoding))
    images: Groups[_Entry] = Groups(chain(listed, captions))
    finder = request.finder(first, "images", [*first.parent.folders(), *request.root.folders()])
    splits = frozenset(split for split, _ in lists)

    def records() -> Iterator[Record]:
        for name, entries in images:
            places = {split: origin for origin, split, _ in entries if split}
            if len(places) > 1:
                one, other, *_ = places.values()
                raise CapsightError(
                    f"{other}: {name} is also listed in {one}. Keep each image in one split."
                )
            if not places and "train" in splits:
                yield Problem(entries[0][0], f"{name} is in no split list", loses_image=False)
                continue
            sample = Sample(name, finder.find(name), entries[0][0], next(iter(places), "train"))
            rows = [sample._replace(origin=o, captions=(text,)) for o, s, text in entries if not s]
            yield from joined(rows or [sample])

    files = request.files + [file for _, file in lists]
    return Source("flickr", records, splits | {"train"}, files)


def _captions(file: Location, encoding: str | None) -> Iterator[tuple[str, _Entry]]:
    has_begun = False
    for number, line in _with_quoted_newlines(numbered_lines(file, encoding)):
        origin, match = f"{file}, line {number}", _LINE.fullmatch(line)
        is_title = not match and not has_begun and number <= _LONGEST_TITLE
        if is_title or not line.strip(' \t,;|"'):
            continue
        rest, separator = (match["rest"], match["separator"] or "\t") if match else ("", "\t")
        cells = [cell for row in split_rows([(number, rest)], separator) for cell in row.cells]
        is_unclosed = "\n" in rest.strip() and rest.count('"') % 2
        if not match or is_unclosed or (len(cells) > 1 and (separator == "\t" or rest[0] == '"')):
            raise CapsightError(
                f"{origin}: expected IMAGE#NUMBER, a tab, a caption and no more, "
                f"but found {line[:60]!r}. Correct or remove the line."
            )
        has_begun = True
        yield match["image"], (origin, None, rest if len(cells) > 1 else "".join(cells))
    if not has_begun:
        raise CapsightError(f"{file}: this file lists no images. Check that it is complete.")


def _with_quoted_newlines(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Real captions hold lone quotes, so a quote stays open only over lines that name no image."""
    start, held = 0, ""
    for number, line in lines:
        if held.count('"') % 2 and len(held) < MAX_CAPTION_CHARACTERS and not _LINE.fullmatch(line):
            held += f"\n{line}"
            continue
        yield start, held
        start, held = number, line
    yield start, held


def _listed(file: Location, split: Split, encoding: str | None) -> Iterator[tuple[str, _Entry]]:
    is_empty = True
    for row in split_rows(numbered_lines(file, encoding), "\t"):
        is_empty = False
        yield row.cells[0], (f"{file}, line {row.line}", split, "")
    if is_empty:
        raise CapsightError(f"{file}: this list is empty. Fill it, or remove the file.")


READER = Reader(read, claims=claims)
