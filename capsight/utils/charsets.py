"""Turns a user's bytes into valid text, a piece at a time."""

import codecs
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import chardet

from capsight.errors import CapsightError, printable
from capsight.utils.limits import MAX_LINE_CHARACTERS
from capsight.utils.terminal import report

_REMEDY = "Save the file as UTF-8, or for a dataset name its encoding with --encoding."
_reported: set[str] = set()


def decode(
    pieces: Callable[[], Iterable[bytes]], name: object, encoding: str | None = None
) -> Iterator[str]:
    """Every line ends in a bare LF."""
    encoding = encoding or _detect(pieces, name)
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


def _detect(pieces: Callable[[], Iterable[bytes]], name: object) -> str:
    # Plain ASCII says nothing about the rest of a file.
    sample = next((piece for piece in pieces() if not piece.isascii() or b"\0" in piece), b"")
    found = chardet.detect(sample, max_bytes=len(sample) + 1, prefer_superset=True)
    encoding = found["encoding"] or "utf-8"
    if not encoding.lower().startswith("utf"):
        _refuse_if_partly_utf8(
            pieces(), name, len(sample.decode(encoding, "replace")) < len(sample)
        )
        if encoding not in _reported:
            _reported.add(encoding)
            guess = f"{printable(str(name))} is not Unicode, and is read as {encoding}"
            report(f"warning: {guess}. Do its letters look wrong? {_REMEDY}")
    return encoding


def _refuse_if_partly_utf8(pieces: Iterable[bytes], name: object, is_multibyte: bool) -> None:
    """No one encoding reads such a file, and any would garble some of its lines in silence."""
    utf8_lines, other_lines, first_other, number, rest = 0, 0, 0, 0, b""
    for piece in chain(pieces, [b"\n"]):
        *lines, rest = re.split(rb"\r\n?|\n", rest[-MAX_LINE_CHARACTERS:] + piece)
        for line in lines:
            number += 1
            if "\ufffd" in line.decode(errors="replace"):
                other_lines, first_other = other_lines + 1, first_other or number
            else:
                utf8_lines += not line.isascii()
    # A short line of Chinese or Japanese is often valid UTF-8 by chance.
    if utf8_lines >= (other_lines if is_multibyte else 1) and other_lines:
        raise CapsightError(
            f"{name}, line {first_other}: not valid UTF-8, although other lines are. Retype or "
            "remove such lines. If none is meant as UTF-8, name the encoding with --encoding."
        )


def valid_text(text: str) -> str:
    """Scraped JSON holds halves of emoji, and file names hold bytes of other encodings."""
    return text if text.isascii() else text.encode(errors="replace").decode()
