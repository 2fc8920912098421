"""COCO captions together with each image's categories, from the instances file beside them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from capsight.data.io.groups import Groups
from capsight.data.readers.labelled import instances
from capsight.data.readers.request import Request
from capsight.data.samples import Problem, Record, Sample, Source
from capsight.errors import CapsightError


def with_labels(captioned: Source, request: Request) -> Source:
    if captioned.format != "coco":
        raise CapsightError(
            f"data.labels is true, but {request.root} is not in COCO format. Unset it."
        )
    files = [f.parent / f.name.replace("captions", "instances", 1) for f in request.files]
    for file in files:
        if file in request.files or not file.is_file():
            raise CapsightError(
                f"data.labels is true, but {file} does not exist as instances. Add that file."
            )
    labelled = instances.read(replace(request, files=files), "coco_instances")
    labels = (
        sample._replace(objects=None) for sample in labelled.records() if isinstance(sample, Sample)
    )
    pairs = Groups(chain(_keyed(captioned.records(), True), _keyed(labels, False)))

    def records() -> Iterator[Record]:
        for _, entries in pairs:
            found = [
                r.labels for is_wanted, r in entries if not is_wanted and isinstance(r, Sample)
            ]
            for record in (record for is_wanted, record in entries if is_wanted):
                if isinstance(record, Sample) and found:
                    record = record._replace(labels=found[0])
                yield record

    if not any(isinstance(record, Sample) and record.labels for record in records()):
        raise CapsightError(f"{files[0]}: it labels no captioned image. Check the pair of files.")
    return replace(
        captioned, records=records, files=request.files + files, classes=labelled.classes
    )


def _keyed(records: Iterator[Record], is_wanted: bool) -> Iterator[tuple[str, tuple[bool, Record]]]:
    for record in records:
        key = record.origin if isinstance(record, Problem) else f"{record.split} {record.key}"
        yield key, (is_wanted, record)
