"""A text file, line by line."""

from collections.abc import Iterator

from capsight.config.sections.data import SourceConfig
from capsight.data.io.locations import Location
from capsight.errors import CapsightError
from capsight.utils.charsets import decode
from capsight.utils.limits import MAX_LINE_CHARACTERS


def numbered_lines(file: Location, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """A file's lines, numbered from 1, and without their endings."""
    number, unfinished = 1, ""
    for text in decode(file.pieces, file, encoding):
        *lines, unfinished = (unfinished + text).split("\n")
        yield from enumerate(lines, start=number)
        number += len(lines)
        if len(unfinished) > MAX_LINE_CHARACTERS:
            raise CapsightError(
                f"{file}, line {number}: over the limit of {MAX_LINE_CHARACTERS:,} characters "
                "for one line. Put each record on a line of its own."
            )
    if unfinished:
        yield number, unfinished


def text_of(content: bytes, name: str, config: SourceConfig) -> str:
    return "".join(decode(lambda: [content], name, config.encoding))
