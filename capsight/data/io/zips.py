"""A zip archive as a folder. Nothing is unpacked."""

import os
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import IO

from capsight.data.io.file_errors import MissingFileError, UnreadableFileError
from capsight.data.io.locations import Location
from capsight.data.litter import is_litter
from capsight.errors import CapsightError

_NAME_IS_UTF_8, _IS_ENCRYPTED = 0x800, 0x1


class _Index:
    def __init__(self, file: Location) -> None:
        try:
            with file._explained():
                stream = file._open(seekable=True)
            self.archive = zipfile.ZipFile(stream)
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
            raise CapsightError(
                f"{file}: this is not a whole zip file ({error}). Fetch it again."
            ) from error
        self.files: dict[str, zipfile.ZipInfo] = {}
        self.folders: dict[str, dict[str, bool]] = {"": {}}
        """Each one's entries, and whether they are folders."""
        for entry in self.archive.infolist():
            name = _name_of(entry)
            if entry.filename.endswith(("/", "\\")) or is_litter(name):
                continue
            if entry.flag_bits & _IS_ENCRYPTED:
                raise CapsightError(f"{file}: it needs a password. Unpack it.")
            self.files[name], is_folder = entry, False
            while name:
                name, _, member_name = name.rpartition("/")
                self.folders.setdefault(name, {})[member_name], is_folder = is_folder, True


def _name_of(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    if not entry.flag_bits & _NAME_IS_UTF_8:
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so.
            name = name.encode("cp437").decode()
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")


@lru_cache(32)
def _index(file: Location, *version: object) -> _Index:
    return _Index(file)


@dataclass(frozen=True)
class ZipMember(Location):
    """`path` is that of the archive, which is what DVC watches."""

    member: str = ""

    @property
    def _archive(self) -> Location:
        return Location(self.path, self.fs, self.base)

    @property
    def _index(self) -> _Index:
        # A forked worker must not share its parent's place in the file.
        archive = self._archive
        return _index(archive, self.base, os.getpid(), self.fs or archive.stamp())

    def __str__(self) -> str:
        return f"{self._archive}/{self.member}".removesuffix("/")

    def __truediv__(self, name: str) -> Location:
        member = posixpath.normpath(posixpath.join(self.member, name))
        return self._respelled("" if member == "." else member)

    @property
    def _spelling(self) -> str:
        return self.member

    def _respelled(self, spelling: str) -> Location:
        return replace(self, member=spelling.lstrip("/"))

    @property
    def _real(self) -> str:
        return str(self)

    @property
    def _is_http(self) -> bool:
        return False

    @property
    def is_pattern(self) -> bool:
        return False

    @property
    def name(self) -> str:
        return posixpath.basename(self.member) or self._archive.stem

    @property
    def parent(self) -> Location:
        return self / ".." if self.member else self._archive.parent

    def is_dir(self) -> bool:
        return self.member in self._index.folders

    def is_file(self) -> bool:
        return self.member in self._index.files

    def stamp(self, strict: bool = False) -> str:
        entry = self._index.files.get(self.member)
        return f"{entry.file_size} {entry.CRC}" if entry else ""

    def _entries(self) -> Iterator[tuple[str, bool]]:
        return iter(self._index.folders[self.member].items())

    def _open(self, seekable: bool) -> IO[bytes]:
        if self.member not in (index := self._index).files:
            raise MissingFileError(str(self), "it does not exist")
        try:
            return index.archive.open(index.files[self.member])
        except NotImplementedError as error:
            raise UnreadableFileError(str(self), "its compression is an unusual one") from error


def as_folder(place: Location) -> Location:
    """The inside of a zip file. Anything else stays as it is."""
    is_zip = place.name.lower().endswith(".zip") and not isinstance(place, ZipMember)
    return ZipMember(place.path, place.fs, place.base) if is_zip and place.is_file() else place
