"""PASCAL VOC: `Annotations/ID.xml`, `JPEGImages/ID.jpg` and the lists in `ImageSets/Main`."""

import io
import math
from collections.abc import Iterator
from xml.etree import ElementTree

from capsight.data.io.groups import Groups
from capsight.data.io.image_finder import ImageFinder
from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import Location, UnreadableFileError
from capsight.data.readers.captioned.caption_files import text_of
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import SPLITS, Instance, Objects, Problem, Record, Sample, Source, Split
from capsight.errors import CapsightError
from capsight.utils.limits import MAX_NESTING, TOO_DEEP

_Parsed = tuple[list[str], Objects]
"""The objects, and the name of each one's class."""


def find(root: Location) -> list[Location]:
    return [root] if {"Annotations", "JPEGImages"} <= set(root.listing()[0]) else []


def read(request: Request) -> Source:
    (root,) = request.files
    names: set[str] = set()
    splits: set[Split] = set()

    def parsed() -> Iterator[tuple[str, tuple[Split, _Parsed] | Problem]]:
        for split, key in _listed(root):
            file = root / "Annotations" / f"{key}.xml"
            try:
                annotation = _parse(text_of(file.read(), str(file), request.config))
            except UnreadableFileError as error:
                yield key, Problem(str(file), error.cause)
            except (ElementTree.ParseError, ValueError, CapsightError) as error:
                yield key, Problem(str(file), f"not a VOC annotation ({error})")
            else:
                names.update(annotation[0])
                splits.add(split)
                yield key, (split, annotation)

    entries, classes = Groups(parsed()), sorted(names)
    apart = request.config.images
    images = Location.of(apart, root.base) if apart else root / "JPEGImages"
    finder = ImageFinder(images, [images])

    def records() -> Iterator[Record]:
        for key, entry in ((key, entry) for key, own in entries for entry in own):
            if isinstance(entry, Problem):
                yield entry
                continue
            split, (labels, objects) = entry
            for instance, label in zip(objects["instances"], labels, strict=True):
                instance["label"] = classes.index(label)
            present = {i["label"] for i in objects["instances"] if not i["ignored"]}
            usual = images / f"{key}.jpg"
            image = usual if usual.fs or usual.is_file() else finder.find(key)
            origin = str(root / "Annotations" / f"{key}.xml")
            yield Sample(key, image, origin, split, (), tuple(sorted(present)), objects, key)

    return Source("voc", records, frozenset(splits), [root], "objects", classes)


def _listed(root: Location) -> Iterator[tuple[Split, str]]:
    folder = root / "ImageSets" / "Main"
    lists = {
        f.stem.lower(): f for f in folder.files("train.txt", "val.txt", "trainval.txt", "test.txt")
    }
    if not lists:
        yield from (("train", file.stem) for file in (root / "Annotations").files("*.xml"))
    if "trainval" in lists and not {"train", "val"} <= set(lists):
        lists = {"train": lists["trainval"]} | {k: f for k, f in lists.items() if k == "test"}
    for split in SPLITS:
        if split in lists:
            yield from (
                (split, line.strip()) for _, line in numbered_lines(lists[split]) if line.strip()
            )


def _parse(text: str) -> _Parsed:
    if "<!ENTITY" in text:
        raise ValueError("it defines entities")
    depth = 0
    for event, root in ElementTree.iterparse(io.StringIO(text.lstrip()), ("start", "end")):  # noqa: B007
        depth += 1 if event == "start" else -1
        if depth > MAX_NESTING:
            raise ValueError(TOO_DEEP)
    labels, instances = [], []
    # Direct children only: a person's head and hands are parts, not objects.
    for thing in root.findall("object"):
        left, top, right, bottom = (
            _number(thing, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")
        )
        # VOC counts pixels from 1, and a box includes its last one.
        box = [left - 1, top - 1, right - left + 1, bottom - top + 1]
        is_difficult = thing.findtext("difficult", "").strip().lower() in ("1", "true")
        instances.append(Instance(label=0, box=box, area=box[2] * box[3], ignored=is_difficult))
        labels.append(thing.findtext("name", "").strip())
    if not all(labels):
        raise ValueError("an object has no name")
    size = [int(_number(root, f"size/{side}", "0")) for side in ("width", "height")]
    return labels, Objects(size=size if all(size) else None, instances=instances)


def _number(element: ElementTree.Element, path: str, default: str = "") -> float:
    text = (element.findtext(path) or default).strip()
    if not text or not math.isfinite(number := float(text)):
        raise ValueError(f"{path} is not a number")
    return number


READER = Reader(read)
