"""BigDL's images in SequenceFiles: `[NAME\\n]LABEL`, then width, height and BGR bytes."""

from collections.abc import Iterator

import numpy as np

from capsight.data.images import encode_pixels
from capsight.data.io.hadoop import is_sequence_file, sequence_records
from capsight.data.io.locations import Location
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Problem, Record, Sample, Source
from capsight.utils.limits import MAX_CLASSES


def claims(inventory: Inventory) -> Iterator[Claim]:
    def judge(file: Location) -> Finding | None:
        is_one = file.suffix == ".seq" or is_sequence_file(file)
        return Finding(Evidence.LABELS, "it has Hadoop SequenceFiles") if is_one else None

    names = ["*"] if inventory.given else ["*.seq", "part-*[0-9]"]
    return inventory.claims(names, judge, are_shards=True)


def read(request: Request) -> Source:
    wanted = request.config.classes
    classes = [str(label) for label in range(1, min(wanted or 0, MAX_CLASSES) + 1)]

    def records() -> Iterator[Record]:
        for file in request.files:
            split = request.split_of(file)
            for number, (key, value) in enumerate(sequence_records(file), start=1):
                origin = f"{file}, record {number}"
                name, _, text = key.decode(errors="replace").strip().rpartition("\n")
                digits = text.strip().removesuffix(".0")
                label = int(digits) if digits.isdecimal() and len(digits) < 10 else 0
                width, height = (int.from_bytes(value[i : i + 4], signed=True) for i in (0, 4))
                if not 1 <= label <= MAX_CLASSES:
                    yield Problem(origin, f"its label is {text[:40]!r}, not 1 to {MAX_CLASSES:,}")
                elif wanted and label > wanted:
                    yield Problem(origin, f"its label {label} is above data.classes", False)
                elif min(width, height) < 1 or len(value) != 8 + 3 * width * height:
                    yield Problem(origin, f"{len(value)} bytes are not {width} x {height} pixels")
                else:
                    classes.extend(map(str, range(len(classes) + 1, label + 1)))
                    pixels = np.frombuffer(value, np.uint8, offset=8).reshape(height, width, 3)
                    image, name = encode_pixels(pixels[..., ::-1]), name or f"{file.name}/{number}"
                    yield Sample(name, image, origin, split, labels=(label - 1,))

    files, splits = request.files, request.splits()
    return Source("sequence_files", records, splits, files, "classes", classes, holds_images=True)


READER = Reader(read, claims=claims)
