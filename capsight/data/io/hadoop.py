"""Hadoop SequenceFiles of Text keys and values: plain, record- or block-compressed."""

import bz2
import io
import zlib
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from capsight.data.io.locations import Location, read_up_to
from capsight.errors import CapsightError
from capsight.utils.limits import MAX_RECORD_BYTES, TOO_LARGE

_MAGIC, _TEXT = b"SEQ\x06", b"org.apache.hadoop.io.Text"
_SYNC_FOLLOWS, _SYNC_BYTES = -1, 16
_CODECS = ("DefaultCodec", "DeflateCodec", "GzipCodec", "BZip2Codec", "SnappyCodec")


class _DamageError(Exception):
    pass


class _Fields:
    """Hadoop's primitives. Every length is checked before it is believed."""

    def __init__(self, source: IO[bytes] | bytes) -> None:
        self._file = io.BytesIO(source) if isinstance(source, bytes) else source
        self.offset = 0

    def take(self, count: int, may_end: bool = False) -> bytes:
        if not 0 <= count <= MAX_RECORD_BYTES:
            raise _DamageError(TOO_LARGE if count > 0 else "a length is negative")
        content = read_up_to(self._file, count)
        self.offset += len(content)
        if len(content) < count and (content or not may_end):
            raise _DamageError("it is cut short")
        return content

    def int32(self) -> int:
        return int.from_bytes(self.take(4), signed=True)

    def length(self) -> int:
        """A variable-length integer, which is never negative here."""
        first = int.from_bytes(self.take(1), signed=True)
        if first >= 0:
            return first
        if not -120 <= first < -112:
            raise _DamageError("a length is negative")
        return int.from_bytes(self.take(-112 - first))

    def text(self) -> bytes:
        return self.take(self.length())


def is_sequence_file(file: Location) -> bool:
    with file.open() as stream:
        return read_up_to(stream, len(_MAGIC)) == _MAGIC


def sequence_records(file: Location) -> Iterator[tuple[bytes, bytes]]:
    with file.open() as stream:
        fields = _Fields(stream)
        try:
            for key, value in _records(fields):
                yield _only_text(key), _only_text(value)
        except _DamageError as error:
            raise CapsightError(
                f"{file}, byte {fields.offset}: this SequenceFile cannot be read: {error}. "
                "Fetch or write it again."
            ) from error


def _records(fields: _Fields) -> Iterator[tuple[bytes, bytes]]:
    codec, in_blocks = _header(fields)
    sync = fields.take(_SYNC_BYTES)
    while start := fields.take(4, may_end=True):
        size = int.from_bytes(start, signed=True)
        if size == _SYNC_FOLLOWS:
            if fields.take(_SYNC_BYTES) != sync:
                raise _DamageError("a sync marker is wrong")
            if in_blocks:
                yield from _block(fields, codec)
        elif in_blocks:
            raise _DamageError("a sync marker is missing")
        else:
            key = fields.take(fields.int32())
            value = fields.take(size - len(key))
            yield key, _decompress(value, codec) if codec else value


def _header(fields: _Fields) -> tuple[str, bool]:
    if fields.take(len(_MAGIC)) != _MAGIC:
        raise _DamageError("it does not begin with SEQ and version 6")
    if (fields.text(), fields.text()) != (_TEXT, _TEXT):
        raise _DamageError("its keys and values are not both of the class Text")
    compressed, in_blocks = fields.take(2)
    codec = fields.text().decode(errors="replace").rpartition(".")[2] if compressed else ""
    if (compressed or in_blocks) and codec not in _CODECS:
        raise _DamageError(f"its codec is {codec[:40]!r}, not one of {', '.join(_CODECS)}")
    for _ in range(2 * fields.int32()):
        fields.text()  # Metadata.
    return codec, bool(in_blocks)


def _block(fields: _Fields, codec: str) -> Iterator[tuple[bytes, bytes]]:
    count = fields.length()
    parts = [_decompress(fields.text(), codec) for _ in range(4)]
    key_sizes, keys, value_sizes, values = readers = [_Fields(part) for part in parts]
    for _ in range(count):
        yield keys.take(key_sizes.length()), values.take(value_sizes.length())
    if [reader.offset for reader in readers] != list(map(len, parts)):
        raise _DamageError("a block holds more records than it says")


def _only_text(serialized: bytes) -> bytes:
    fields = _Fields(serialized)
    text = fields.text()
    if fields.offset != len(serialized):
        raise _DamageError("a record's lengths disagree")
    return text


def _decompress(content: bytes, codec: str) -> bytes:
    try:
        if codec == "SnappyCodec":
            return _unsnap(content)
        # 32 lets zlib take its own header or gzip's.
        stream = bz2.BZ2Decompressor() if codec == "BZip2Codec" else zlib.decompressobj(32 + 15)
        plain = stream.decompress(content, MAX_RECORD_BYTES)
    except (zlib.error, OSError, pa.ArrowException) as error:
        raise _DamageError(f"its compressed data is damaged ({error})") from error
    if not stream.eof:
        raise _DamageError(TOO_LARGE if len(plain) == MAX_RECORD_BYTES else "it is cut short")
    return plain


def _unsnap(content: bytes) -> bytes:
    """Hadoop frames Snappy as runs: a plain size, then sized pieces that add up to it."""
    fields, plain = _Fields(content), bytearray()
    while fields.offset < len(content):
        end = len(plain) + fields.int32()
        if end > MAX_RECORD_BYTES:
            raise _DamageError(TOO_LARGE)
        while len(plain) < end:
            piece, size = fields.take(fields.int32()), 0
            for place, byte in enumerate(piece[:5]):
                size |= (byte & 0x7F) << 7 * place
                if byte < 0x80:
                    break
            if len(plain) + size > end:
                raise _DamageError("a record's lengths disagree")
            plain += pa.decompress(piece, size, "snappy", asbytes=True)
    return bytes(plain)
