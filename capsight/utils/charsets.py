"""Turns bytes into text, however they were saved, a piece at a time."""

import codecs
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from capsight.errors import CapsightError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Western words have accents here and there; Cyrillic or Japanese ones are all high bytes.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{5}|(?:[\x81-\x9f][\x40-\xfc]){4}")


def decode(
    pieces: Callable[[], Iterable[bytes]], name: object, encoding: str | None = None
) -> Iterator[str]:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, unless one is named. Every line ends in a bare LF."""
    encoding = encoding or _choose_encoding(pieces(), name)
    characters = codecs.getincrementaldecoder(encoding)()
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    for piece in chain(filter(None, pieces()), [b""]):
        try:
            text = newlines.decode(characters.decode(piece, not piece), not piece)
        except UnicodeError as error:
            line += piece.count(b"\n", 0, getattr(error, "start", 0))
            raise CapsightError(
                f"{name}, line {line}: the text is not valid {encoding}. Save the file as UTF-8."
            ) from error
        if "\0" in text:
            raise CapsightError(f"{name}: this is not a text file. Save it as UTF-8.")
        # Files that were joined end to end keep a mark in front of each part.
        yield text.replace("\ufeff", "")
        line += text.count("\n")


def _choose_encoding(pieces: Iterable[bytes], name: object) -> str:
    remaining = iter(pieces)
    first = next(remaining, b"")
    for mark, encoding in _BYTE_ORDER_MARKS:
        if first.startswith(mark):
            return encoding
    for zeros, others, encoding in ((1, 0, "utf-16-le"), (0, 1, "utf-16-be")):
        if set(first[zeros:8:2]) == {0} and 0 not in first[others:8:2]:
            return encoding

    lenient, looks_western = codecs.getincrementaldecoder("utf-8")("ignore"), True
    for piece in chain([first], remaining):
        if piece.isascii():
            continue
        # One valid multi-byte character shows a UTF-8 file, if perhaps a damaged one.
        if not lenient.decode(piece).isascii():
            return "utf-8"
        looks_western = looks_western and not _NOT_WESTERN.search(piece)
    if not looks_western:
        raise CapsightError(
            f"{name}: the text is neither Unicode nor Windows-1252. Save the file as UTF-8, or "
            "for a dataset name its encoding in data.encoding, such as cp1251 or shift_jis."
        )
    return "cp1252"
