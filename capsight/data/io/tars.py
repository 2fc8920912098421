"""The files of a tar archive, in one pass. A damaged archive is an error, not a short one."""

import lzma
import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any, Self

from capsight.data.io.locations import Location
from capsight.data.litter import is_litter
from capsight.errors import CapsightError
from capsight.utils.limits import MAX_RECORD_BYTES, TOO_LARGE

TAR_NAMES = ("*.tar", "*.tar.gz", "*.tgz", "*.tar.bz2", "*.tar.xz")


class _StrictHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            # Only a block of zeros is a proper end; tarfile also stops at any bad header.
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from error

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if not 0 <= self.size <= MAX_RECORD_BYTES:
            raise CapsightError(f"{self.name}: {TOO_LARGE}")
        return super()._proc_member(archive)  # type: ignore[misc]


def is_tar(file: Location) -> bool:
    return file.name.lower().endswith(tuple(name[1:] for name in TAR_NAMES))


def tar_files(file: Location) -> Iterator[tuple[str, bytes | None]]:
    """Names and contents, without litter. A link has no content."""
    last = "its start"
    with file.open() as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r|*", tarinfo=_StrictHeader) as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    name = posixpath.normpath(member.name.replace("\\", "/")).lstrip("/")
                    if not member.isdir() and not is_litter(name):
                        content = archive.extractfile(member) if member.isreg() else None
                        yield name, content.read() if content else None
                        last = name
        except CapsightError as error:
            raise CapsightError(f"{file}, {error}. Pack the archive without it.") from error
        except (tarfile.TarError, EOFError, ValueError, lzma.LZMAError) as error:
            raise CapsightError(
                f"{file}, after {last}: this is not a whole tar file ({error}). Fetch it again."
            ) from error
