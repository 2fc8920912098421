"""A file or folder, on this machine or behind an fsspec URL."""

import fnmatch
import gzip
import os
import posixpath
import re
import shutil
import stat
import tempfile
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import IO, Any, cast
from urllib.parse import quote, unquote
from zipfile import BadZipFile

from braceexpand import braceexpand

from capsight.config.sections.data import is_url
from capsight.data.io.file_errors import (
    CutOffError,
    MissingFileError,
    RefusedFileError,
    UnreachableFileError,
    UnreadableFileError,
)
from capsight.data.litter import is_litter
from capsight.errors import CapsightError
from capsight.utils.limits import MAX_FILES_IN_A_PATTERN, MAX_RECORD_BYTES, TOO_LARGE
from capsight.utils.signed_urls import signed, unsigned

_VERSION_FIELDS = ("size", "ETag", "etag", "Last-Modified", "LastModified", "mtime", "updated")
_PIECE = 2**20
_READS_OF_A_RECORD = 3


def loose(name: str) -> str:
    """Windows and macOS ignore case, and macOS spells accents in two parts."""
    return unicodedata.normalize("NFC", name).casefold()


def matching(*patterns: str) -> Callable[[str], bool]:
    wanted = re.compile("|".join(fnmatch.translate(loose(pattern)) for pattern in patterns))
    return lambda name: wanted.match(loose(name)) is not None


@dataclass(frozen=True, slots=True)
class Location:
    path: str
    fs: Any = None
    """An fsspec file system. Local files go without, which is several times faster."""
    base: str = field(default="", compare=False)
    """Where a relative path starts. It is in no name or hash, so a workspace can move."""

    @classmethod
    def of(cls, text: str | os.PathLike[str], base: str | os.PathLike[str] = "") -> "Location":
        text = os.fspath(text)
        if not is_url(text):
            return cls(os.path.normpath(os.path.expanduser(text)), None, os.fspath(base))
        from capsight.data.io.remote import file_system  # Late: aiohttp is slow to import.

        fs, path = file_system(signed(text))
        return (
            cls(path)
            if "file" in fs.protocol
            else cls(path if "?" in path else path.rstrip("/"), fs)
        )

    def __str__(self) -> str:
        return self.fs.unstrip_protocol(unsigned(self.path)) if self.fs else self.path

    def __truediv__(self, name: str) -> "Location":
        if self._is_http:
            scheme, _, rest = self._plain.partition("://")
            return Location(f"{scheme}://{posixpath.normpath(f'{rest}/{quote(name)}')}", self.fs)
        paths = posixpath if self.fs else os.path
        return Location(paths.normpath(paths.join(self.path, name)), self.fs, self.base)

    def child(self, name: str) -> "Location":
        """The folder of that name, in any case and Unicode form, or else where it would be."""
        exact = self / name
        if self._is_http or exact.is_dir():
            return exact
        return next((f for f in self.folders() if loose(f.name) == loose(name)), exact)

    def below(self, folder: "Location") -> str | None:
        """The path from that folder, with forward slashes; None if it lies elsewhere."""
        path, top = (str(place).replace(os.sep, "/").rstrip("/") + "/" for place in (self, folder))
        if top == "./" and not (os.path.isabs(path) or path.startswith("../") or self.fs):
            return path.removeprefix(top).rstrip("/")
        return path.removeprefix(top).rstrip("/") if path.startswith(top) else None

    def within(self, pattern: str) -> "Location":
        """Joins a pattern to this path. Unlike `/`, it leaves braces and stars as they are."""
        return self._respelled(f"{self._spelling}/{pattern}")

    @property
    def _spelling(self) -> str:
        return self.path

    def _respelled(self, spelling: str) -> "Location":
        return replace(self, path=spelling)

    @property
    def on_disk(self) -> str:
        return os.path.join(self.base, self.path)

    @property
    def is_pattern(self) -> bool:
        return ("{" in self.path or "*" in self.path) and not os.path.exists(self.on_disk)

    @property
    def _is_http(self) -> bool:
        return self.fs is not None and self.path.startswith(("http://", "https://"))

    @property
    def _plain(self) -> str:
        return self.path.partition("?")[0] if self._is_http else self.path

    @property
    def name(self) -> str:
        name = os.path.basename(self._plain)
        return unquote(name) if self._is_http else name

    @property
    def stem(self) -> str:
        return os.path.splitext(self.name.removesuffix(".gz"))[0]

    @property
    def suffix(self) -> str:
        """The suffix, in lower case, and looking through `.gz`."""
        return os.path.splitext(self.name.lower().removesuffix(".gz"))[1]

    @property
    def parent(self) -> "Location":
        if self.fs is None:
            return self / ".."
        is_host = self._is_http and self._plain.count("/") == 2
        return self if is_host else Location(posixpath.dirname(self._plain), self.fs)

    def is_dir(self) -> bool:
        if self.fs is None:
            return os.path.isdir(self.on_disk)
        if self._is_http and self.suffix and self.parent != self:
            return False  # fsspec would download the whole file, to look for links in it.
        # A web server may serve a folder's files, and refuse to list them.
        with suppress(MissingFileError, RefusedFileError), self._explained():
            if self._is_http:
                return self.fs.isdir(f"{self.path}/")
            return self.fs.info(self.path)["type"] == "directory"
        return False

    def is_file(self) -> bool:
        """Whether it is a file. A server's transient error is raised, and is never a no."""
        if self.fs is None:
            return os.path.isfile(self.on_disk)
        # S3 refuses what it does not have, to whoever may not list the bucket.
        with suppress(MissingFileError, RefusedFileError), self._explained():
            if self._is_http:
                return self.fs.isfile(self.path) and not self.is_dir()
            return self.fs.info(self.path)["type"] == "file"
        return False

    def absent(self, remedy: str) -> CapsightError:
        """Why `is_file` said no."""
        try:
            with self.open():
                pass
        except (RefusedFileError, UnreachableFileError) as error:
            return error
        except UnreadableFileError:
            pass
        return CapsightError(f"{self} does not exist. {remedy}")

    def stamp(self, strict: bool = False) -> str:
        """A text that changes when the file does, and costs no read.

        A strict stamp also changes when bytes are replaced under the same size and time, as by
        `cp -p`. It changes when the file is only copied, linked or given other permissions, too.
        """
        try:
            with self._explained():
                if self.fs is None:
                    status = os.stat(self.on_disk)
                    identity = f" {status.st_ctime_ns} {status.st_ino}" if strict else ""
                    return f"{status.st_size} {status.st_mtime_ns}{identity}"
                facts = self.fs.info(self.path)
                return " ".join(str(facts[key]) for key in _VERSION_FIELDS if key in facts)
        except UnreachableFileError:
            raise  # It says nothing about the file.
        except UnreadableFileError as error:
            return error.cause

    def listing(self) -> tuple[list[str], list[str]]:
        """The names of its folders and of its files: sorted, and without litter."""
        folders: list[str] = []
        files: list[str] = []
        if self.is_dir():
            with self._explained():
                for name, is_folder in self._entries():
                    if not is_litter(name):
                        (folders if is_folder else files).append(name)
        return sorted(folders), sorted(files)

    def _entries(self) -> Iterator[tuple[str, bool]]:
        if self.fs is None:
            with os.scandir(self.on_disk) as entries:
                yield from ((entry.name, entry.is_dir()) for entry in entries)
            return
        for entry in self.fs.ls(self.path + "/" * self._is_http, detail=True):
            child = Location(entry["name"].rstrip("/"), self.fs)
            if child.parent == self and child != self and child.path == child._plain:
                yield child.name, entry["type"] == "directory"

    def folders(self, *patterns: str) -> list["Location"]:
        return self._named(self.listing()[0], patterns or ("*",))

    def files(self, *patterns: str) -> list["Location"]:
        """The files directly inside whose names match, in any case."""
        return self._named(self.listing()[1], patterns)

    def _named(self, names: list[str], patterns: tuple[str, ...]) -> list["Location"]:
        return [self / name for name in filter(matching(*patterns), names)]

    def walk(self, _above: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
        """Each folder from this one down, as a prefix such as `a/b/`, with its files' names."""
        if (real := self._real) in _above:
            return  # A link to a folder that holds it.
        folders, files = self.listing()
        yield "", files
        for folder in folders:
            for prefix, names in (self / folder).walk((*_above, real)):
                yield f"{folder}/{prefix}", names

    @property
    def _real(self) -> str:
        return self.path if self.fs else os.path.realpath(self.on_disk)

    def expand(self) -> list["Location"]:
        """The files that a name with brace ranges or `*` stands for."""
        try:
            paths = list(
                islice(braceexpand(self._spelling, escape=False), MAX_FILES_IN_A_PATTERN + 1)
            )
        except ValueError as error:
            raise CapsightError(f"{self}: a brace is not closed. Correct the pattern.") from error
        if len(paths) > MAX_FILES_IN_A_PATTERN:
            raise CapsightError(
                f"{self}: over the limit of {MAX_FILES_IN_A_PATTERN:,} files. Narrow the pattern."
            )
        found = []
        for file in map(self._respelled, paths):
            matches = file._matches(Location.files)
            if not matches or not matches[0].is_file():
                raise file.absent("Check the path.")
            found += matches
        return found

    def _matches(self, inside: Callable[..., list["Location"]]) -> list["Location"]:
        """`inside` lists a folder's files, or its folders, by a pattern."""
        if "*" not in self._spelling or self.is_dir():
            return [self]
        parents = self.parent._matches(Location.folders)
        if parents == [self.parent] and "*" not in self.name:
            return [self]
        return [match for parent in parents for match in inside(parent, self.name)]

    @contextmanager
    def open(self, *, seekable: bool = False) -> Iterator[IO[bytes]]:
        """A `.gz` file is unpacked as it is read."""
        with self._explained(), self._open(seekable) as file:
            is_packed = self.name.lower().endswith(".gz")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_packed else file

    def _open(self, seekable: bool) -> IO[bytes]:
        if self.fs is None:
            if not stat.S_ISREG(os.stat(self.on_disk).st_mode):
                # Opening a pipe would wait for ever.
                raise UnreadableFileError(self.path, "it is not a plain file")
            return open(self.on_disk, "rb")
        if not self._is_http:
            return self.fs.open(self.path, "rb")
        # One plain request, since many servers cannot serve ranges. Given a size, which a stream
        # does not use, fsspec does not ask for it first.
        stream = self.fs.open(self.path, "rb", block_size=0, size=1)
        if not seekable:
            return stream
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with stream:
            shutil.copyfileobj(stream, copy)
        copy.seek(0)
        return copy

    def pieces(self) -> Iterator[bytes]:
        with self.open() as file:
            while piece := read_up_to(file, _PIECE):
                yield piece

    def read(self) -> bytes:
        """The file's bytes, up to the limit for one record."""
        for _ in range(_READS_OF_A_RECORD - 1):
            with suppress(CutOffError):
                return self._read_once()
        return self._read_once()

    def _read_once(self) -> bytes:
        content = bytearray()
        for piece in self.pieces():
            content += piece
            if len(content) > MAX_RECORD_BYTES:
                raise UnreadableFileError(str(self), TOO_LARGE)
        return bytes(content)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except CapsightError:
            raise
        except Exception as error:
            if self.fs is not None:
                from capsight.data.io.remote import explained

                raise explained(str(self), error) from error
            if isinstance(error, FileNotFoundError):
                raise MissingFileError(str(self), "it does not exist") from error
            if not isinstance(error, OSError | EOFError | zlib.error | BadZipFile):
                raise
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise UnreadableFileError(str(self), cause) from error


def image_bytes(image: Location | bytes) -> bytes:
    """A sample's image file, which a reader gives either in memory or by its place."""
    return image if isinstance(image, bytes) else image.read()


def read_up_to(file: IO[bytes], count: int) -> bytes:
    """Reads `count` bytes, or all that are left. A network stream's `read` may give fewer."""
    pieces = []
    while count and (piece := file.read(min(count, _PIECE))):
        pieces.append(piece)
        count -= len(piece)
    return b"".join(pieces)
