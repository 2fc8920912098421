"""How a dataset was read, in lines for its user."""

from collections.abc import Iterator, Mapping
from itertools import islice

from capsight.data.prepare.suspicions import about_captions, about_classes
from capsight.data.samples import Sample, Source
from capsight.errors import printable

_SAMPLES_SHOWN, _RECORDS_LOOKED_AT, _REMOTE_RECORDS_LOOKED_AT = 3, 2000, 20


def labelled_lines(facts: Mapping[str, str | None]) -> list[str]:
    return [f"{name:9} {text}" for name, text in facts.items() if text]


def conclusions(source: Source) -> list[str]:
    """From its first records, without decoding an image."""
    is_slow = source.holds_images or any(file.fs for file in source.files)
    records = islice(source.records(), _REMOTE_RECORDS_LOOKED_AT if is_slow else _RECORDS_LOOKED_AT)
    first = [own for own in records if isinstance(own, Sample)]
    lines = labelled_lines(source.notes | {"unused": ", ".join(source.unused)})
    for sample in islice(_real(first), _SAMPLES_SHOWN):
        said = next(iter(sample.captions), ", ".join(source.classes[n] for n in sample.labels))
        lines += labelled_lines({"sample": f"{sample.key}  {said[:100]}"})
    captions = [text for sample in first for text in dict.fromkeys(sample.captions)]
    warnings = (*about_captions(captions), *about_classes(source.classes))
    return [printable(line) for line in (*lines, *(f"warning: {own}" for own in warnings))]


def _real(samples: list[Sample]) -> Iterator[Sample]:
    """An image behind a URL is not asked for."""
    for own in samples:
        is_there = isinstance(own.image, bytes) or own.image.fs or own.image.is_file()
        if is_there and (any(own.captions) or own.labels):
            yield own
