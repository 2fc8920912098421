"""CIFAR-10's binary files: each record a label byte, then 1024 red, green and blue bytes."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from capsight.data.images import encode_pixels
from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import read_up_to
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Problem, Record, Sample, Source

NAMES = ("data_batch_*.bin", "test_batch.bin")
_SIDE = 32
_RECORD_BYTES = 1 + 3 * _SIDE**2
_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"


def read(request: Request) -> Source:
    lists = request.files[0].parent.files("batches.meta.txt")
    named = [
        line.strip()
        for file in lists
        for _, line in numbered_lines(file, request.config.encoding)
        if line.strip()
    ]
    classes = named or _CLASSES.split()

    def records() -> Iterator[Record]:
        for file in request.files:
            split = request.split_of(file)
            with file.open() as stream:
                for number in count(1):
                    origin, record = f"{file}, record {number}", read_up_to(stream, _RECORD_BYTES)
                    if len(record) < _RECORD_BYTES:
                        if record or number == 1:
                            yield Problem(origin, "the file is cut short here")
                        break
                    if record[0] >= len(classes):
                        yield Problem(
                            origin, f"its label is {record[0]}, of {len(classes)} classes"
                        )
                        continue
                    planes = np.frombuffer(record, np.uint8, offset=1).reshape(3, _SIDE, _SIDE)
                    image = encode_pixels(planes.transpose(1, 2, 0))
                    yield Sample(f"{file.stem}/{number}", image, origin, split, labels=(record[0],))

    files = request.files + lists
    return Source(
        "cifar10", records, request.splits(), files, "classes", classes, holds_images=True
    )


def claims(inventory: Inventory) -> Iterator[Claim]:
    finding = Finding(Evidence.LABELS, "its files are named as CIFAR-10's")
    names = ["*.bin"] if inventory.given else NAMES
    return inventory.claims(names, lambda _: finding, are_shards=True)


READER = Reader(read, claims=claims)
