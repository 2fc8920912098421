"""How a dataset was read, in lines for its user."""

from collections.abc import Mapping, Sequence
from itertools import islice

from capsight.data.prepare.suspicions import about_captions, about_classes
from capsight.data.samples import Sample, Source
from capsight.errors import printable

_SAMPLES_SHOWN, _RECORDS_LOOKED_AT, _REMOTE_RECORDS_LOOKED_AT = 3, 2000, 20


def labelled_lines(facts: Mapping[str, str | None]) -> list[str]:
    return [f"{name:9} {text}" for name, text in facts.items() if text]


def conclusions(source: Source) -> list[str]:
    """Describes a source from its first records, without decoding an image."""
    is_slow = source.holds_images or any(file.fs for file in source.files)
    records = islice(source.records(), _REMOTE_RECORDS_LOOKED_AT if is_slow else _RECORDS_LOOKED_AT)
    first = [record for record in records if isinstance(record, Sample)]
    lines = labelled_lines(source.notes | {"unused": ", ".join(source.unused)})
    said = [(sample.key, _said(sample, source.classes)) for sample in first if _is_real(sample)]
    lines += [labelled_lines({"sample": f"{key}  {text[:100]}"})[0] for key, text in varied(said)]
    captions = [text for sample in first for text in dict.fromkeys(sample.captions)]
    warnings = (*about_captions(captions), *about_classes(source))
    return [printable(line) for line in (*lines, *(f"warning: {warning}" for warning in warnings))]


def varied(samples: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Three names with their texts, which differ if they can: datasets are often sorted."""
    distinct = list({sample[1]: sample for sample in samples}.values())
    chosen = distinct if len(distinct) >= _SAMPLES_SHOWN else list(samples)
    return chosen[:: max(1, len(chosen) // _SAMPLES_SHOWN)][:_SAMPLES_SHOWN]


def _said(sample: Sample, classes: Sequence[str]) -> str:
    return next(iter(sample.captions), ", ".join(classes[number] for number in sample.labels))


def _is_real(sample: Sample) -> bool:
    """An image behind a URL is not asked for."""
    image = sample.image
    is_there = isinstance(image, bytes) or image.fs or image.is_file()
    return bool(is_there and (any(sample.captions) or sample.labels))
