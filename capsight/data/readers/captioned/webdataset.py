"""WebDataset: tars in which neighbours with one stem, such as 7.jpg and 7.txt, are a sample."""

from collections.abc import Iterator
from itertools import groupby, islice

from capsight.config.sections.data import SourceConfig
from capsight.data.images import has_image_suffix
from capsight.data.io.locations import Location
from capsight.data.io.tars import tar_files
from capsight.data.readers.captioned.caption_files import TEXT_SUFFIXES, captions_in_json, text_of
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Problem, Record, Sample, Source, Split
from capsight.errors import CapsightError

_SAMPLES_LOOKED_AT = 20


def is_webdataset(file: Location) -> bool:
    return any(len(parts) > 1 for _, parts in islice(_grouped(file), _SAMPLES_LOOKED_AT))


def read(request: Request) -> Source:
    def records() -> Iterator[Record]:
        for file in request.files:
            split = request.split_of(file)
            for key, parts in _grouped(file):
                yield _sample(f"{file}, {key}", key, parts, split, request.config)

    return Source("webdataset", records, request.splits(), request.files, holds_images=True)


def _stem_and_suffix(name: str) -> tuple[str, str]:
    """WebDataset's stem ends at the first dot, but `a.1.jpg` and `a.2.jpg` are two images."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, suffix.lower()) if dot and "/" not in suffix else (name, "")


def _grouped(file: Location) -> Iterator[tuple[str, dict[str, bytes | None]]]:
    for key, members in groupby(tar_files(file), lambda member: _stem_and_suffix(member[0])[0]):
        yield key, {_stem_and_suffix(name)[1]: content for name, content in members}


def _sample(
    origin: str, key: str, parts: dict[str, bytes | None], split: Split, config: SourceConfig
) -> Record:
    suffix = next((suffix for suffix in parts if has_image_suffix(f"a.{suffix}")), None)
    if suffix is None:
        return Problem(origin, "no image lies next to it; pack with `tar --sort=name`")
    if (image := parts[suffix]) is None:
        return Problem(origin, "it is a link; pack with `tar --dereference --hard-dereference`")
    captions = []
    text = next((parts[kind] for kind in TEXT_SUFFIXES if kind in parts), None)
    try:
        if (record := parts.get("json")) and (text is None or config.caption_column):
            captions = captions_in_json(record, origin, config)
        elif text is not None:
            captions = [text_of(text, origin, config)]
    except CapsightError as error:
        return Problem(origin, str(error).removeprefix(origin).lstrip(":, "))
    return Sample(f"{key}.{suffix}", image, origin, split, tuple(captions))


READER = Reader(read)
