"""Turns a user's bytes into text, a piece at a time."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import chardet

from capsight.errors import CapsightError, printable
from capsight.utils.terminal import report

# What Windows and spreadsheets save. With rarer ones to choose from, short files are misread.
_CANDIDATES = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp932", "cp949", "gb18030", "big5"),
)
_REMEDY = "Save the file as UTF-8, or for a dataset name its encoding with --encoding."
_reported: set[str] = set()


def decode(
    pieces: Callable[[], Iterable[bytes]], name: object, encoding: str | None = None
) -> Iterator[str]:
    """Every line ends in a bare LF."""
    encoding = encoding or _detect(pieces(), name)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    for piece in chain(filter(None, pieces()), [b""]):
        try:
            text = decoder.decode(piece, not piece)
        except UnicodeError as error:
            line += piece.count(b"\n", 0, getattr(error, "start", 0))
            raise CapsightError(f"{name}, line {line}: not valid {encoding}. {_REMEDY}") from error
        if "\0" in text:
            raise CapsightError(f"{name}: this is not a text file. {_REMEDY}")
        # Files that were joined end to end keep a mark in front of each part.
        yield text.replace("\ufeff", "")
        line += text.count("\n")


def _detect(pieces: Iterable[bytes], name: object) -> str:
    # Plain ASCII says nothing about the rest of a file.
    sample = next((piece for piece in pieces if not piece.isascii() or b"\0" in piece), b"")
    found = chardet.detect_all(
        sample, True, max_bytes=len(sample) + 1, include_encodings=_CANDIDATES
    )
    # A near tie goes to Windows-1252, as such files have always been read.
    best = max(
        found,
        key=lambda own: own["confidence"] * (1.25 if own["encoding"] == "Windows-1252" else 1),
    )
    encoding = best["encoding"] or "utf-8"
    if not encoding.lower().startswith("utf") and encoding not in _reported:
        _reported.add(encoding)
        guess = f"{printable(str(name))} is not Unicode, and is read as {encoding}"
        report(f"warning: {guess}. Do its letters look wrong? {_REMEDY}")
    return encoding
