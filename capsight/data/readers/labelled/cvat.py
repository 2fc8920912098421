"""CVAT's XML for images: one file, with each image's boxes, polygons and tags."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from capsight.data.io.cells import Label, enclosing_box
from capsight.data.io.lines import text_of
from capsight.data.io.locations import Location
from capsight.data.io.split_names import split_named
from capsight.data.io.xml_files import parse_xml
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.labels import Labelled, labelled_source
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Problem, Sample, Source
from capsight.errors import CapsightError


def claims(inventory: Inventory) -> Iterator[Claim]:
    def judge(file: Location) -> Finding | None:
        head = next(file.pieces(), b"").replace(b"\0", b"")
        is_ours = b"<annotations" in head[:1000] and b"<image " in head
        return Finding(Evidence.LABELS, f"{file.name} lists images' labels") if is_ours else None

    return inventory.claims(["*.xml"], judge)


def read(request: Request) -> Source:
    def rows() -> Iterator[Labelled | Problem]:
        for file in request.files:
            try:
                root = parse_xml(text_of(file.read(), str(file), request.config))
            except ValueError as error:
                raise CapsightError(f"{file}: invalid XML ({error}). Export it again.") from error
            finder = request.finder(file)
            for image in root.findall("image"):
                name = image.get("name", "")
                origin, split = f"{file}, image {name}", split_named(image.get("subset", ""))
                try:
                    labels = [_label(shape) for shape in image if shape.get("label")]
                except (KeyError, ValueError):
                    yield Problem(origin, "a shape is rotated, or is neither a box nor a polygon")
                    continue
                split = split or request.split_of(file)
                yield Sample(name, finder.find(name, split), origin, split), labels

    return labelled_source("cvat", rows(), request.files)


def _label(shape: Element) -> Label:
    name, given = shape.attrib["label"], shape.attrib
    if shape.tag == "tag":
        return Label(name)
    if float(given.get("rotation", 0)):
        raise ValueError("it is rotated")
    if shape.tag == "box":
        corners = [(float(given[f"x{end}"]), float(given[f"y{end}"])) for end in ("tl", "br")]
        return Label(name, enclosing_box(corners))
    numbers = [float(number) for number in given["points"].replace(";", ",").split(",")]
    box = enclosing_box(list(zip(numbers[::2], numbers[1::2], strict=True)))
    return Label(name, box, polygon=numbers if shape.tag == "polygon" else None)


READER = Reader(read, claims=claims)
