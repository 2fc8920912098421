"""COCO captions."""

from collections.abc import Iterator
from typing import Any

from typing_extensions import TypedDict

from capsight.data.io.columns import as_captions
from capsight.data.io.json_files import JsonFile
from capsight.data.io.locations import Location
from capsight.data.readers.coco_layout import AnnotatedImages, json_files
from capsight.data.readers.request import Reader, Request, one_dataset, split_named
from capsight.data.samples import Problem, Record, Source


class _Annotation(TypedDict):
    image_id: int | str
    caption: Any


def find(root: Location) -> list[Location]:
    """COCO publishes no captions for its test split."""
    files = json_files(root, "captions*.json")
    return one_dataset([file for file in files if split_named(file.stem) != "test"], root)


def read(request: Request) -> Source:
    documents = (JsonFile(file, request.config.encoding) for file in request.files)
    parts = [AnnotatedImages(request, document, _Annotation) for document in documents]

    def records() -> Iterator[Record]:
        for entry in (entry for part in parts for entry in part):
            if isinstance(entry, Problem):
                yield entry
            else:
                sample, _, notes = entry
                yield sample._replace(captions=tuple(as_captions([n["caption"] for n in notes])))

    return Source("coco", records, request.splits(), request.files)


READER = Reader(read)
