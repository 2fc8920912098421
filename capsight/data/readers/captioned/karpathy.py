"""Karpathy's split files: `images`, each with its file, split and sentences."""

from collections.abc import Iterator
from typing import Any, NotRequired

from typing_extensions import TypedDict

from capsight.data.io.cells import as_captions
from capsight.data.io.json_files import JsonFile
from capsight.data.io.split_names import split_in_cell
from capsight.data.readers.coco_layout import json_claims
from capsight.data.readers.inventory import Evidence, Finding
from capsight.data.readers.request import ByImage, Reader, Request
from capsight.data.samples import Sample, Source


class _Image(TypedDict):
    filename: str
    filepath: NotRequired[str]
    split: NotRequired[str]
    cocoid: NotRequired[int]
    sentences: list[Any]


def read(request: Request) -> Source:
    def rows() -> Iterator[Sample]:
        for file in request.files:
            finder, default = request.finder(file), request.given_split(file)
            images = JsonFile(file, request.config.encoding).checked("images", _Image)
            for index, image in enumerate(images):
                name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
                origin, captions = f"{file}, images.{index}", as_captions(image["sentences"])
                stated = image.get("split")
                split = split_in_cell(stated, "train", origin) if stated else default
                found = finder.find(name, split)
                split = split or finder.split_of(found) or "train"
                yield Sample(name, found, origin, split, tuple(captions), id=image.get("cocoid"))

    images = ByImage(rows())
    return Source("karpathy", images, images.splits, request.files)


_FINDING = Finding(Evidence.CAPTIONS, "its JSON has `images`, each with `sentences`")
READER = Reader(
    read, claims=lambda candidate: json_claims(candidate, "karpathy", _FINDING, "dataset*")
)
