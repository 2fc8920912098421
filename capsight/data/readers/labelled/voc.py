"""PASCAL VOC: `Annotations/ID.xml`, `JPEGImages/ID.jpg` and the lists in `ImageSets/Main`."""

import math
from collections.abc import Iterator
from xml.etree import ElementTree

from capsight.data.io.file_errors import UnreadableFileError
from capsight.data.io.groups import Groups
from capsight.data.io.image_finder import ImageFinder
from capsight.data.io.lines import numbered_lines, text_of
from capsight.data.io.locations import Location, loose
from capsight.data.io.split_names import SPLITS, Split
from capsight.data.io.xml_files import parse_xml
from capsight.data.readers.companions import Companions
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Instance, Objects, Problem, Record, Sample, Source
from capsight.errors import CapsightError, TransientError

_Parsed = tuple[list[str], Objects]
"""The objects, and the name of each one's class."""


_XML = Companions((".xml",), ("annotations", "labels", "xml"))


def claims(inventory: Inventory) -> Iterator[Claim]:
    folders = {loose(prefix): prefix for prefix in inventory.folders}
    is_apart, uses = bool(inventory.config.images), ("*.xml", "*.txt")
    tops = [
        prefix
        for key, prefix in folders.items()
        if (folder := folders.get(f"{key}annotations/"))
        and (
            f"{key}jpegimages/" in folders or (is_apart and inventory.folders[folder].has([".xml"]))
        )
    ]
    finding = Finding(Evidence.LABELS, "it has Annotations and JPEGImages")
    yield from (Claim([inventory.root / prefix], finding, uses) for prefix in tops)
    some = [] if tops else _XML.some(inventory)
    if any(b"<bndbox" in files[0].read() for files in some):
        finding = Finding(Evidence.LABELS, "images have boxes in .xml files of their names")
        yield Claim([inventory.root], finding, ("*.xml",), seen=_XML)


def read(request: Request) -> Source:
    (root,) = request.files
    names: set[str] = set()
    splits: set[Split] = set()

    def parsed() -> Iterator[tuple[str, tuple[Sample, _Parsed] | Problem]]:
        for sample, file in _by_image(root) if request.seen else _by_list(request):
            try:
                annotation = _parse(text_of(file.read(), str(file), request.config))
            except TransientError:
                raise
            except UnreadableFileError as error:
                yield sample.key, Problem(str(file), error.cause)
            except (ValueError, CapsightError) as error:
                yield sample.key, Problem(str(file), f"not a VOC annotation ({error})")
            else:
                names.update(annotation[0])
                splits.add(sample.split)
                yield sample.key, (sample, annotation)

    entries, classes = Groups(parsed()), sorted(names)

    def records() -> Iterator[Record]:
        for entry in (entry for _, group in entries for entry in group):
            if isinstance(entry, Problem):
                yield entry
                continue
            sample, (labels, objects) = entry
            for instance, label in zip(objects["instances"], labels, strict=True):
                instance["label"] = classes.index(label)
            present = {i["label"] for i in objects["instances"] if not i["ignored"]}
            yield sample._replace(labels=tuple(sorted(present)), objects=objects)

    return Source("voc", records, frozenset(splits or {"train"}), [root], "objects", classes)


def _by_image(root: Location) -> Iterator[tuple[Sample, Location]]:
    """Reads one XML file per image, as LabelImg and Roboflow write it."""
    for pair in _XML.pairs(root, *_XML.layout(root)):
        if not isinstance(pair, Location):
            sample, files = pair
            image = root / sample.key

            yield sample, files[0] if files else image.parent / f"{image.stem}.xml"


def _by_list(request: Request) -> Iterator[tuple[Sample, Location]]:
    (root,) = request.files
    images, notes = request.images_apart() or root.child("JPEGImages"), root.child("Annotations")
    finder = ImageFinder(images, [images])
    for split, key in _listed(root, request.config.encoding):
        usual, file = images / f"{key}.jpg", notes / f"{key}.xml"
        image = usual if usual.fs or usual.is_file() else finder.find(key)
        yield Sample(key, image, str(file), split, id=key), file


def _listed(root: Location, encoding: str | None) -> Iterator[tuple[Split, str]]:
    folder = root.child("ImageSets").child("Main")
    lists = {
        f.stem.lower(): f for f in folder.files("train.txt", "val.txt", "trainval.txt", "test.txt")
    }
    if not lists:
        yield from (("train", file.stem) for file in root.child("Annotations").files("*.xml"))
    if "trainval" in lists and not {"train", "val"} <= set(lists):
        lists = {"train": lists["trainval"]} | {k: f for k, f in lists.items() if k == "test"}
    for split in SPLITS:
        if split in lists:
            yield from (
                (split, line.strip())
                for _, line in numbered_lines(lists[split], encoding)
                if line.strip()
            )


def _parse(text: str) -> _Parsed:
    root = parse_xml(text)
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


READER = Reader(read, claims=claims)
