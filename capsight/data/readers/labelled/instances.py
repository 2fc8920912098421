"""COCO and LVIS instances, and iNaturalist's labels, which are instances without boxes."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, NotRequired

from pydantic import Field, FiniteFloat
from typing_extensions import TypedDict

from capsight.data.io.json_files import JsonFile
from capsight.data.readers.coco_layout import AnnotatedImages, CocoImage
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Instance, Objects, Problem, Record, Source
from capsight.errors import CapsightError


class _Category(TypedDict):
    id: int | str
    name: str | int
    frequency: NotRequired[str]


class _Label(TypedDict):
    image_id: int | str
    category_id: int | str


class _Instance(_Label):
    bbox: NotRequired[Annotated[list[FiniteFloat], Field(min_length=4, max_length=4)]]
    area: NotRequired[FiniteFloat | None]
    iscrowd: NotRequired[bool | None]
    segmentation: NotRequired[Any]


def read(request: Request, format: str) -> Source:
    has_boxes = format != "inaturalist"
    parts, categories = list[AnnotatedImages](), list[_Category]()
    for file in request.files:
        document = JsonFile(file, request.config.encoding)
        own = sorted(document.checked("categories", _Category), key=_id_order)
        if not own:
            raise CapsightError(f"{file}: it needs `categories` (id, name). Add them.")
        if parts and [c["id"] for c in own] != [c["id"] for c in categories]:
            raise CapsightError(f"{file}: its categories are not the other split's. Make them so.")
        categories = categories or own
        parts.append(AnnotatedImages(request, document, _Instance if has_boxes else _Label))
    places = {str(category["id"]): place for place, category in enumerate(categories)}

    def records() -> Iterator[Record]:
        for entry in (entry for part in parts for entry in part):
            if isinstance(entry, Problem):
                yield entry
                continue
            sample, image, notes = entry
            if unknown := [n["category_id"] for n in notes if str(n["category_id"]) not in places]:
                raise CapsightError(
                    f"{sample.origin}: its category {unknown[0]!r} is not in `categories`. Add it."
                )
            labels = tuple(sorted({places[str(note["category_id"])] for note in notes}))
            objects = _objects(image, notes, places) if has_boxes else None
            yield sample._replace(labels=labels, objects=objects)

    return Source(
        format,
        records,
        request.splits(),
        request.files,
        "objects" if has_boxes else "classes",
        [str(category["name"]) for category in categories],
        [{k: v for k, v in category.items() if k != "name"} for category in categories],
    )


def _id_order(category: _Category) -> tuple[bool, int | str]:
    return isinstance(category["id"], str), category["id"]


def _objects(image: CocoImage, notes: list[_Instance], places: Mapping[str, int]) -> Objects:
    instances = []
    for note in (note for note in notes if "bbox" in note):
        box, label = note["bbox"], places[str(note["category_id"])]
        area, is_crowd = note.get("area") or box[2] * box[3], bool(note.get("iscrowd"))
        instances.append(Instance(label=label, box=box, area=area, ignored=is_crowd))
        if note.get("segmentation"):
            instances[-1]["mask"] = note["segmentation"]
    width, height = image.get("width"), image.get("height")
    objects = Objects(size=[width, height] if width and height else None, instances=instances)
    if "neg_category_ids" in image:
        objects["absent"], objects["incomplete"] = (
            [places[str(category)] for category in categories if str(category) in places]
            for categories in (
                image["neg_category_ids"],
                image.get("not_exhaustive_category_ids", []),
            )
        )
    return objects


COCO_READER = Reader(partial(read, format="coco_instances"))
LVIS_READER = Reader(partial(read, format="lvis"))
INATURALIST_READER = Reader(partial(read, format="inaturalist"))
