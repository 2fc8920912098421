"""COCO captions."""

from collections.abc import Iterator
from typing import Any

from typing_extensions import TypedDict

from capsight.data.io.cells import as_captions
from capsight.data.io.json_files import JsonFile
from capsight.data.readers.coco_layout import AnnotatedImages, json_claims, splits_of
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Problem, Record, Source


class _Annotation(TypedDict):
    image_id: int | str
    caption: Any


def claims(inventory: Inventory) -> Iterator[Claim]:
    finding = Finding(Evidence.CAPTIONS, "its JSON has `images`, and `annotations` with captions")
    found = list(json_claims(inventory, "coco", finding, "*caption*"))
    yield from found
    if not found:  # Then reading it says what it lacks.
        unknown = Finding(Evidence.NONE, "")
        yield from inventory.claims(
            ["*.json"] if inventory.given else ["captions*.json"],
            lambda file: (
                None if (shape := inventory.shape(file)).is_rows or shape.format else unknown
            ),
        )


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

    return Source("coco", records, splits_of(parts), request.files)


READER = Reader(read, claims=claims)
