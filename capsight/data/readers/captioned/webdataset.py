"""WebDataset: tars in which neighbours with one stem, such as 7.jpg and 7.txt, are a sample."""

from collections.abc import Iterator
from itertools import groupby, islice

from capsight.config.sections.data import SourceConfig
from capsight.data.images import has_image_suffix
from capsight.data.io.locations import Location
from capsight.data.io.tars import TAR_NAMES, tar_files
from capsight.data.readers.captioned.caption_files import Parts, Said, captions_in, labels_in
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.labels import Classes, Labelled, numbered
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Problem, Record, Sample, Source
from capsight.errors import CapsightError

_SAMPLES_LOOKED_AT = 20


def _said(file: Location, config: SourceConfig) -> Said | None:
    """What a tar's files say, or None if its files do not come in groups."""
    first = [(f"{file}, {key}", parts) for key, parts in islice(_grouped(file), _SAMPLES_LOOKED_AT)]
    return Said.by(first, config) if any(len(parts) > 1 for _, parts in first) else None


def claims(inventory: Inventory) -> Iterator[Claim]:
    def judge(file: Location) -> Finding | None:
        if not (said := _said(file, inventory.config)):
            return None
        found = said.finding(inventory.labelled, inventory.config, "next to them in tar files")
        # Even odd texts are all that such shards can be read as.
        return (
            found._replace(evidence=found.evidence or Evidence.CAPTIONS)
            if any(said.captions)
            else found
        )

    return inventory.claims(TAR_NAMES, judge, preferred="*.tar", are_shards=True)


def read(request: Request) -> Source:
    config, files = request.config, request.files
    said = next(filter(None, (_said(file, config) for file in files)), Said([], False))
    gives_labels = said.gives_labels(request.labelled, config)

    def samples() -> Iterator[Labelled | Problem]:
        for file in files:
            for key, parts in _grouped(file):
                found = _sample(Sample(key, b"", f"{file}, {key}", request.split_of(file)), parts)
                yield (
                    found
                    if isinstance(found, Problem)
                    else _described(found, parts, config, gives_labels)
                )

    # Shards list no classes, so that takes a pass of its own.
    classes = Classes()
    for sample, labels in (
        (sample for sample in samples() if not isinstance(sample, Problem)) if gives_labels else ()
    ):
        classes.add(labels, sample.origin)
    numbers = classes.numbers()

    def records() -> Iterator[Record]:
        return (
            sample if isinstance(sample, Problem) else numbered(*sample, numbers)
            for sample in samples()
        )

    return Source(
        "webdataset",
        records,
        request.splits(),
        files,
        classes.kind if gives_labels else "captions",
        list(numbers),
        holds_images=True,
        is_captioned_too=gives_labels and said.has_captions,
    )


def _stem_and_suffix(name: str) -> tuple[str, str]:
    """WebDataset's stem ends at the first dot, but `a.1.jpg` and `a.2.jpg` are two images."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, f".{suffix.lower()}") if dot and "/" not in suffix else (name, "")


def _grouped(file: Location) -> Iterator[tuple[str, Parts]]:
    for key, members in groupby(tar_files(file), lambda member: _stem_and_suffix(member[0])[0]):
        yield key, {_stem_and_suffix(name)[1]: content for name, content in members}


def _sample(bare: Sample, parts: Parts) -> Record:
    suffix = next(filter(has_image_suffix, parts), None)
    if suffix is None:
        return Problem(bare.origin, "no image lies next to it; pack with `tar --sort=name`")
    if (image := parts[suffix]) is None:
        return Problem(
            bare.origin, "it is a link; pack with `tar --dereference --hard-dereference`"
        )
    return bare._replace(key=bare.key + suffix, image=image)


def _described(
    sample: Sample, parts: Parts, config: SourceConfig, gives_labels: bool
) -> Labelled | Problem:
    try:
        if gives_labels:
            return sample, labels_in(parts, sample.origin, config)
        captions = captions_in(parts, sample.origin, config, by_line=False)
    except CapsightError as error:
        return Problem.of(sample.origin, error)
    return sample._replace(captions=tuple(captions)), ()


READER = Reader(read, claims=claims)
