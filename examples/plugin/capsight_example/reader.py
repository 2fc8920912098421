"""A dataset reader: each file's name is its caption, as in `007__a-red-kite.png`."""

from collections.abc import Iterator

from pydantic import Field

from capsight.extend import Location, Problem, Reader, Request, Sample, Section, Source


class NameSettings(Section):
    space: str = Field(default="-", min_length=1, description="what stands between words")


def read(request: Request) -> Source:
    def records() -> Iterator[Sample | Problem]:
        for file in request.root.files("*.png", "*.jpg"):
            caption = file.stem.partition("__")[2].replace(request.settings.space, " ")
            if caption:
                yield Sample(file.name, file, origin=str(file), captions=(caption,))
            else:
                yield Problem(str(file), "its name has no caption after __")

    return Source("named_files", records, frozenset({"train"}), [request.root])


def recognizes(place: Location) -> bool:
    return bool(place.files("*__*.png", "*__*.jpg"))


READER = Reader(read, NameSettings, recognizes)
