"""YOLO: for each image a text file, with a class and a box or a polygon on each line."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from capsight.config.documents import parse_yaml
from capsight.data.io.cells import Label
from capsight.data.io.lines import numbered_lines, text_of
from capsight.data.io.locations import Location
from capsight.data.io.split_names import Split, split_of_folder
from capsight.data.readers.companions import Companions, orphan
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.labels import Labelled, labelled_source
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Objects, Problem, Source
from capsight.errors import CapsightError

_FILES = Companions((".txt",), ("labels",))
_LINE = re.compile(r"\s*\d+(\.0*)?(\s+[-+.\deE]+){4,}\s*")
_NAME_LISTS = ("classes.txt", "*.names", "*darknet.labels", "labels.txt")
_SLACK = 1.5


def are_boxes(lines: Sequence[str]) -> bool:
    return 2 * sum(bool(_LINE.fullmatch(line[:2000].rstrip("-+.eE"))) for line in lines) > len(
        lines
    )


def claims(inventory: Inventory) -> Iterator[Claim]:
    lines: list[str] = []
    for file, *_ in _FILES.some(inventory):
        try:
            lines += filter(
                str.strip, text_of(file.read(), str(file), inventory.config).split("\n")
            )
        except CapsightError as error:
            lines.append(Problem.of(str(file), error).cause)
    if are_boxes(lines):
        finding = Finding(Evidence.LABELS, "images have boxes in .txt files of their names")
        lists = [inventory.root / name for name in inventory.names("*.yaml", "*.yml", *_NAME_LISTS)]
        yield Claim([inventory.root], finding, ("*.txt",), seen=lists)


def read(request: Request) -> Source:
    (root,), config = request.files, request.config
    names, has_keypoints = _classes(request.seen, config.encoding)
    (splits, twins), listed = _FILES.layout(root), _listed_splits(root, config.encoding)

    def rows() -> Iterator[Labelled | Problem]:
        for pair in _FILES.pairs(root, splits, twins):
            if isinstance(pair, Location):
                if pair not in request.seen and not split_of_folder(pair.stem):
                    yield orphan(pair)
                continue
            (sample, files), labels = pair, []
            folder, _, name = sample.key.rpartition("/")
            split = splits.get(folder and f"{folder}/") or listed.get(name, "train")
            origin = sample.origin
            try:
                # An image without a file shows none of the classes.
                for number, line in numbered_lines(files[0], config.encoding) if files else ():
                    origin = f"{files[0]}, line {number}"
                    labels += [_label(line, names, has_keypoints)] if line.strip() else []
            except (ValueError, CapsightError) as error:
                yield Problem.of(origin, error)
            else:
                yield sample._replace(split=split, objects=Objects(size=None, instances=[])), labels

    return labelled_source("yolo", rows(), [root], list(names.values()))


def _label(line: str, names: dict[int, str], has_keypoints: bool) -> Label:
    if not _LINE.fullmatch(line):
        raise ValueError(f"{line[:40]!r} is not a class and four or more numbers")
    number, *values = map(float, line.split())
    if names and int(number) not in names:
        raise ValueError(f"its class is {number:g}, but only {len(names)} are named")
    # After a box may come a confidence, or keypoints.
    polygon = values if len(values) >= 6 and len(values) % 2 == 0 and not has_keypoints else None
    if not all(math.isfinite(number) and abs(number) <= _SLACK for number in polygon or values[:4]):
        raise ValueError("its numbers are not shares of the image's sides, from 0 to 1")
    if polygon:
        across, down = polygon[::2], polygon[1::2]
        box = [min(across), min(down), max(across) - min(across), max(down) - min(down)]
    else:
        x, y, width, height = values[:4]
        box = [x - width / 2, y - height / 2, width, height]
    return Label(names.get(int(number), str(int(number))), box, True, polygon)


def _classes(files: list[Location], encoding: str | None) -> tuple[dict[int, str], bool]:
    """The class names by number, and whether boxes are followed by keypoints."""
    for file in sorted(files, key=lambda path: path.suffix not in (".yaml", ".yml")):
        lines = [line for _, line in numbered_lines(file, encoding)]
        if file.suffix not in (".yaml", ".yml"):
            return dict(enumerate(filter(None, map(str.strip, lines)))), False
        about: Any = parse_yaml("\n".join(lines), str(file))
        names = about.get("names") if isinstance(about, dict) else None
        if isinstance(names, list | dict):
            pairs = dict(enumerate(names)) if isinstance(names, list) else names
            if not all(str(number).isdecimal() for number in pairs):
                raise CapsightError(f"{file}: `names` must be a list, or go by number. Correct it.")
            return dict(
                sorted((int(n), str(name)) for n, name in pairs.items())
            ), "kpt_shape" in about
    return {}, False


def _listed_splits(root: Location, encoding: str | None) -> dict[str, Split]:
    """Each image's split, by the image's name, from Darknet's train.txt and its like."""
    return {
        re.split(r"[/\\]", line.strip())[-1]: split
        for file in root.files("*.txt")
        if (split := split_of_folder(file.stem))
        for _, line in numbered_lines(file, encoding)
    }


READER = Reader(read, claims=claims)
