"""JSON of any size: the items of its lists, checked against a shape."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

import ijson
import numpy as np
from pydantic import TypeAdapter, ValidationError

from capsight.data.io.locations import Location
from capsight.errors import CapsightError
from capsight.utils.charsets import decode
from capsight.utils.files import parse_json
from capsight.utils.limits import MAX_LINE_CHARACTERS, MAX_NESTING, TOO_DEEP

# Python's parser takes pandas' NaN and places errors exactly, but needs the file in memory.
LARGEST_READ_WHOLE = 16 * 2**20
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))

Shape = TypeVar("Shape")


class JsonFile:
    def __init__(self, file: Location, encoding: str | None = None) -> None:
        self.file, self._encoding = file, encoding
        pieces, size = [], 0
        for piece in self._pieces():
            pieces.append(piece)
            size += len(piece)
            if size > LARGEST_READ_WHOLE:
                break
        self._is_streamed = size > LARGEST_READ_WHOLE
        self._whole = None if self._is_streamed else parse_json(b"".join(pieces).decode(), file)

    def items(self, key: str) -> Iterator[Any]:
        """The items of the list under a top-level key; for "", of the list that the file is."""
        if self._is_streamed:
            return self._streamed(f"{key}.item" if key else "item", ijson.items_coro)
        found = self._whole.get(key) if key and isinstance(self._whole, dict) else None
        found = found if key else self._whole
        return iter(found if isinstance(found, list) else ())

    def pairs(self, key: str) -> Iterator[tuple[str, Any]]:
        """The pairs of the object under a top-level key; for "", of the object that the file is."""
        if self._is_streamed:
            return self._streamed(key, ijson.kvitems_coro)
        found = self._whole.get(key) if key and isinstance(self._whole, dict) else self._whole
        return iter(found.items() if isinstance(found, dict) else ())

    def first_keys(self) -> list[str]:
        """The keys at the top level. Of a large file, those in its first piece."""
        if not self._is_streamed:
            return list(self._whole) if isinstance(self._whole, dict) else []
        events = ijson.sendable_list()
        with suppress(ijson.JSONError, ValueError):  # Reading it will tell.
            ijson.parse_coro(events).send(next(self._pieces()))
        return [value for place, event, value in events if (place, event) == ("", "map_key")]

    def all_keys(self) -> Iterator[str]:
        if not self._is_streamed:
            return iter(self.first_keys())
        events = self._streamed("", lambda found, _, **options: ijson.parse_coro(found, **options))
        return (value for place, event, value in events if (place, event) == ("", "map_key"))

    def first(self, key: str) -> dict[str, Any]:
        item = next(self.items(key), None)
        return item if isinstance(item, dict) else {}

    def checked(self, key: str, shape: type[Shape]) -> Iterator[Shape]:
        adapter = TypeAdapter(shape)
        for index, item in enumerate(self.items(key)):
            try:
                yield adapter.validate_python(item)
            except ValidationError as error:
                problem = error.errors()[0]
                place = ".".join(map(str, [key, index, *problem["loc"][:1]]))
                raise CapsightError(
                    f"{self.file}, {place}: {problem['msg']}. Correct or remove that entry."
                ) from error

    def _pieces(self) -> Iterator[bytes]:
        texts = decode(self.file.pieces, self.file, self._encoding)
        return _within_depth((text.encode() for text in texts if text), self.file)

    def _streamed(self, prefix: str, parsing: Callable[..., Any]) -> Iterator[Any]:
        found = ijson.sendable_list()
        parser, line, size = parsing(found, prefix, use_float=True), 1, 0
        for piece in chain(self._pieces(), [b""]):
            try:
                parser.send(piece) if piece else parser.close()
            except (ijson.JSONError, ValueError) as error:
                cause = " ".join(str(error).split()[:24])
                raise CapsightError(
                    f"{self.file}, after line {line} and byte {size}: invalid JSON ({cause}). "
                    "Correct the file, or fetch it again if it was cut short."
                ) from error
            yield from found
            found.clear()
            line, size = line + piece.count(b"\n"), size + len(piece)


def parse_record(text: str, origin: str) -> Any:
    """One small document, such as a line of JSON Lines."""
    if text.count("[") + text.count("{") > MAX_NESTING:
        list(_within_depth([text.encode()], origin))
    try:
        return json.loads(text, strict=False)
    except ValueError as error:
        raise CapsightError(f"{origin}: invalid JSON ({getattr(error, 'msg', error)})") from error


def _within_depth(pieces: Iterable[bytes], name: object) -> Iterator[bytes]:
    """Passes the pieces on, having counted their brackets outside strings, and long strings."""
    depth, in_string, backslash, line, unclosed = 0, False, b"", 1, 0
    for piece in pieces:
        unescaped = _ESCAPE.sub(b"", backslash + piece)
        backslash = b"\\" if unescaped.endswith(b"\\") else b""
        unclosed = unclosed + len(piece) if in_string and b'"' not in unescaped else 0
        if unclosed > MAX_LINE_CHARACTERS:
            raise CapsightError(
                f"{name}, line {line}: a string is over the limit of {MAX_LINE_CHARACTERS:,} "
                "bytes. Shorten it, or close its quote."
            )
        line += piece.count(b"\n")
        marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
        if len(marks):
            quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
            depths = depth + np.cumsum(_DEPTH_CHANGE[marks] * ~quoted)
            if depths.max() > MAX_NESTING:
                raise CapsightError(f"{name}: {TOO_DEEP}. Flatten it.")
            depth, in_string = int(depths[-1]), bool(quoted[-1])
        yield piece
