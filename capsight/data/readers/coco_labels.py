"""Each image's categories, from the COCO instances file beside its captions."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from typing_extensions import TypedDict

from capsight.data.readers.coco import CocoImage, files_by_split, read_checked
from capsight.data.samples import Source
from capsight.errors import CapsightError

_NEEDS = (
    "`images` (id, file_name), `annotations` (image_id, category_id) and `categories` (id, name)"
)


class _Category(TypedDict):
    id: int
    name: str


class _Instance(TypedDict):
    image_id: int | str
    category_id: int


class _Instances(TypedDict):
    images: list[CocoImage]
    annotations: list[_Instance]
    categories: list[_Category]


def add_labels(source: Source, folder: Path) -> None:
    """Categories are numbered from 1 in the order of their ids; 0 is the background."""
    if source.format != "coco":
        raise CapsightError(f"data.labels is true, but {folder} is not in COCO format. Unset it.")
    for split, captions in files_by_split(folder).items():
        path = captions.with_name(captions.name.replace("captions", "instances", 1))
        if not path.exists():
            raise CapsightError(f"data.labels is true, but {path} does not exist. Add that file.")
        classes, labels = _read(path)
        if source.classes and classes != source.classes:
            raise CapsightError(f"{path}: its categories are not the other split's. Make them so.")
        source.classes = classes
        samples = source.splits[split]
        source.splits[split] = [replace(s, labels=tuple(sorted(labels[s.key]))) for s in samples]
        if not any(sample.labels for sample in source.splits[split]):
            raise CapsightError(f"{path}: it labels no image of {captions.name}. Check the pair.")


def _read(path: Path) -> tuple[list[str], dict[str, set[int]]]:
    dataset = read_checked(path, _Instances, _NEEDS)
    categories = sorted(dataset["categories"], key=lambda category: category["id"])
    numbers = {category["id"]: number for number, category in enumerate(categories, start=1)}
    names = {image["id"]: image["file_name"] for image in dataset["images"]}
    labels: dict[str, set[int]] = defaultdict(set)
    for index, instance in enumerate(dataset["annotations"]):
        if instance["category_id"] not in numbers or instance["image_id"] not in names:
            raise CapsightError(
                f"{path}, annotations.{index}: its image or category is not listed. Add it."
            )
        labels[names[instance["image_id"]]].add(numbers[instance["category_id"]])
    return ["background", *(category["name"] for category in categories)], labels
