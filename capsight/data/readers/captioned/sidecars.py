"""A folder of images, each with a file of its name: a caption on each line, JSON, or a label."""

from collections.abc import Iterator
from dataclasses import replace

from capsight.data.io.locations import Location
from capsight.data.readers.captioned.caption_files import (
    SUFFIXES,
    TEXT_SUFFIXES,
    Parts,
    Said,
    captions_in,
    labels_in,
)
from capsight.data.readers.companions import Companions, Pair, orphan
from capsight.data.readers.inventory import Claim, Inventory
from capsight.data.readers.labelled.yolo import are_boxes
from capsight.data.readers.labels import Labelled, labelled_source
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Problem, Record, Source
from capsight.errors import CapsightError, TransientError

_FILES = Companions(
    SUFFIXES, ("captions", "caption", "texts", "text", "txt", "labels", "annotations")
)


def _said(inventory: Inventory) -> tuple[Said, set[str]]:
    """What the sidecar files say, with the suffixes that are there."""
    some = _FILES.some(inventory)
    samples = ((str(files[0]), _parts(files, but_faults=True)) for files in some)
    return Said.by(samples, inventory.config), {file.suffix for files in some for file in files}


def claims(inventory: Inventory) -> Iterator[Claim]:
    (said, suffixes), config = _said(inventory), inventory.config
    texts = suffixes & set(TEXT_SUFFIXES)
    may_be = said.has_captions or said.has_labels or (texts and not are_boxes(said.captions))
    if not may_be and config.format == "auto":
        return
    if said.gives_labels(inventory.labelled, config):
        suffixes -= texts
    elif texts and not config.caption_column:
        suffixes = texts
    where = f"in {' and '.join(sorted(suffixes))} files of their names"
    finding = said.finding(inventory.labelled, config, where)
    yield Claim([inventory.root], finding, tuple(f"*{suffix}" for suffix in suffixes), said)


def read(request: Request) -> Source:
    (root,), config, said = request.files, request.config, request.seen
    splits, twins = _FILES.layout(root)

    def pairs() -> Iterator[Pair | Problem]:
        for pair in _FILES.pairs(root, splits, twins):
            if not isinstance(pair, Location):
                yield pair
            elif pair.suffix in TEXT_SUFFIXES:
                yield orphan(pair)

    def captioned(pair: Pair) -> Record:
        sample, files = pair
        # JSON beside a text file is not even fetched.
        is_text = files and files[0].suffix in TEXT_SUFFIXES and not config.caption_column
        files = [file for file in files if not is_text or file.suffix in TEXT_SUFFIXES]
        try:
            captions = captions_in(_parts(files), sample.origin, config, by_line=True)
        except CapsightError as error:
            return Problem.of(sample.origin, error)
        return sample._replace(captions=tuple(captions))

    def labelled(pair: Pair) -> Labelled | Problem:
        try:
            return pair[0], labels_in(_parts(pair[1]), pair[0].origin, config)
        except CapsightError as error:
            return Problem.of(pair[0].origin, error)

    if said.gives_labels(request.labelled, config):
        rows = (pair if isinstance(pair, Problem) else labelled(pair) for pair in pairs())
        return replace(
            labelled_source("sidecars", rows, [root]), is_captioned_too=said.has_captions
        )

    def records() -> Iterator[Record]:
        return (pair if isinstance(pair, Problem) else captioned(pair) for pair in pairs())

    given = frozenset(split or "train" for split in splits.values() or [None])
    return Source("sidecars", records, given, [root])


def _parts(files: list[Location], but_faults: bool = False) -> Parts:
    parts = {}
    for file in files:
        try:
            parts[file.suffix] = file.read()
        except CapsightError as error:
            if not but_faults or isinstance(error, TransientError):
                raise
    return parts


READER = Reader(read, claims=claims)
