"""A folder of images, each with a text file of its name: a caption on each line."""

import os
from collections.abc import Iterator
from itertools import islice

from capsight.data.images import has_image_suffix, may_be_image
from capsight.data.io.locations import Location
from capsight.data.readers.captioned.caption_files import TEXT_SUFFIXES, text_of
from capsight.data.readers.request import SPLIT_WORDS, Reader, Request
from capsight.data.samples import Problem, Record, Sample, Source, Split
from capsight.errors import CapsightError

_FOLDERS_LOOKED_AT = 50
_ABOUT_THE_DATASET = {"readme", "license", "licence", "notes", "classes"}


def find(root: Location) -> list[Location]:
    for _, names in islice(root.walk(), _FOLDERS_LOOKED_AT):
        texts = _texts(names)
        if any(_text_for(name, texts) for name in names if has_image_suffix(name)):
            return [root]
    return []


def read(request: Request) -> Source:
    (root,) = request.files

    def records() -> Iterator[Record]:
        for prefix, names in root.walk():
            folder, split, texts = root / prefix, _split(prefix), _texts(names)
            unused = set(texts.values())
            for name in names:
                text = _text_for(name, texts)
                if has_image_suffix(name) or (text and may_be_image(name)):
                    unused.discard(text or "")
                    yield _sample(request, prefix + name, folder / name, text, split)
            for name in sorted(unused):
                if os.path.splitext(name)[0].lower() not in _ABOUT_THE_DATASET:
                    yield Problem(str(folder / name), "no image has this name")

    splits: set[Split] = {"train", *(_split(name) for name in root.listing()[0])}
    return Source("sidecars", records, frozenset(splits), [root])


def _split(prefix: str) -> Split:
    return SPLIT_WORDS.get(prefix.partition("/")[0].lower(), "train")


def _texts(names: list[str]) -> dict[str, str]:
    """The text files, by their names without the suffix."""
    parts = ((name, *name.rpartition(".")) for name in names)
    return {stem: name for name, stem, _, suffix in parts if suffix.lower() in TEXT_SUFFIXES}


def _text_for(image: str, texts: dict[str, str]) -> str | None:
    return texts.get(image) or texts.get(os.path.splitext(image)[0])


def _sample(request: Request, key: str, image: Location, text: str | None, split: Split) -> Record:
    if text is None:
        return Sample(key, image, str(image), split)
    file = image.parent / text
    try:
        lines = text_of(file.read(), str(file), request.config).split("\n")
    except CapsightError as error:
        return Problem(str(file), str(error).removeprefix(str(file)).lstrip(":, "))
    return Sample(key, image, str(file), split, tuple(filter(str.strip, lines)))


READER = Reader(read)
