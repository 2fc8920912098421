"""COCO and LVIS instances, and iNaturalist's labels, which are instances without boxes."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, NotRequired

from pydantic import Field, FiniteFloat
from typing_extensions import TypedDict

from capsight.data.io.json_files import JsonFile
from capsight.data.readers.coco_layout import AnnotatedImages, CocoImage, json_claims, splits_of
from capsight.data.readers.inventory import Evidence, Finding
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Instance, Objects, Problem, Record, Sample, Source
from capsight.errors import CapsightError


class _Category(TypedDict):
    id: int | str
    name: str | int
    frequency: NotRequired[str]
    supercategory: NotRequired[Any]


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
    parts, lists = list[AnnotatedImages](), list[list[_Category]]()
    for file in request.files:
        document = JsonFile(file, request.config.encoding)
        lists.append(sorted(document.checked("categories", _Category), key=_id_order))
        if not lists[-1]:
            raise CapsightError(f"{file}: it needs `categories` (id, name). Add them.")
        parts.append(AnnotatedImages(request, document, _Instance if has_boxes else _Label))
    categories, numberings = _merged(_without_project(lists, parts))

    def records() -> Iterator[Record]:
        for part, places in zip(parts, numberings, strict=True):
            for entry in part:
                yield entry if isinstance(entry, Problem) else _labelled(*entry, places, has_boxes)

    return Source(
        format,
        records,
        splits_of(parts),
        request.files,
        "objects" if has_boxes else "classes",
        [str(category["name"]) for category in categories],
        [
            {k: v for k, v in category.items() if k in ("id", "frequency")}
            for category in categories
        ],
    )


def _without_project(
    lists: list[list[_Category]], parts: list[AnnotatedImages]
) -> list[list[_Category]]:
    """Roboflow lists the project itself as category 0, above the real ones."""
    first, *rest = lists[0]
    if first["id"] != 0 or first.get("supercategory") != "none" or not rest:
        return lists
    entries = (entry for part in parts for entry in part if not isinstance(entry, Problem))
    if any(category.get("supercategory") != first["name"] for category in rest) or any(
        note["category_id"] == 0 for _, _, notes in entries for note in notes
    ):
        return lists
    return [[category for category in each if category["id"] != 0] for each in lists]


def _merged(lists: list[list[_Category]]) -> tuple[list[_Category], list[dict[str, int]]]:
    """The classes, and each file's ids as places among them. Splits may each number their own."""
    if len({tuple((category["id"], category["name"]) for category in each) for each in lists}) == 1:
        return lists[0], [{str(category["id"]): at for at, category in enumerate(lists[0])}] * len(
            lists
        )
    names = sorted({str(category["name"]) for each in lists for category in each})
    places = {name: place for place, name in enumerate(names)}
    categories = [_Category(id=place + 1, name=name) for name, place in places.items()]
    return categories, [
        {str(category["id"]): places[str(category["name"])] for category in each} for each in lists
    ]


def _labelled(
    sample: Sample, image: CocoImage, notes: list[Any], places: Mapping[str, int], has_boxes: bool
) -> Sample:
    if unknown := [n["category_id"] for n in notes if str(n["category_id"]) not in places]:
        raise CapsightError(
            f"{sample.origin}: its category {unknown[0]!r} is not in `categories`. Add it."
        )
    labels = tuple(sorted({places[str(note["category_id"])] for note in notes}))
    return sample._replace(
        labels=labels, objects=_objects(image, notes, places) if has_boxes else None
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


def _reader(format: str, what: str, preferred: str) -> Reader:
    finding = Finding(Evidence.LABELS, f"its JSON has `images`, and `annotations` with {what}")
    return Reader(
        partial(read, format=format),
        claims=lambda inventory: json_claims(inventory, format, finding, preferred),
    )


COCO_READER = _reader("coco_instances", "boxes", "instances*")
LVIS_READER = _reader("lvis", "boxes, and lists absent categories", "lvis*")
INATURALIST_READER = _reader("inaturalist", "categories", "*")
