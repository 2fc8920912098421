"""Reading text as people save it, and writing files that are whole or absent."""

import hashlib
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from capsight.errors import CapsightError
from capsight.utils.charsets import decode

_WORTH_REMEMBERING, _SECONDS_TO_SETTLE, _DIGESTS_KEPT = 2**25, 2, 1000


class NewerFormatError(CapsightError):
    """The file is sound, but this release cannot read it."""


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CapsightError(f"{path}: {error.strerror}. Check the path.") from error


def read_bytes(path: Path) -> bytes:
    with _explained(path):
        return path.read_bytes()


def read_text(path: Path) -> str:
    raw = read_bytes(path)
    return "".join(decode(lambda: [raw], path))


def read_json(path: Path) -> Any:
    return parse_json(read_bytes(path), path)


def parse_json(text: str | bytes, name: object, remedy: str = "Correct or restore it.") -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise CapsightError(
            f"{name}, line {error.lineno}, column {error.colno}: invalid JSON ({error.msg}). "
            f"It may have been cut short. {remedy}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise CapsightError(f"{name}: invalid JSON ({error}). {remedy}") from error


def read_versioned(
    path: Path, newest_version: int, *keys: str, remedy: str = "Run `dvc checkout --force`."
) -> dict[str, Any]:
    """The JSON header of one of our stored formats, which must have those keys."""
    header = parse_json(read_bytes(path), path, remedy)
    version = header.get("format_version") if isinstance(header, dict) else None
    if not isinstance(version, int):
        raise CapsightError(f"{path}: no format_version, so capsight did not write this file.")
    if version > newest_version:
        raise NewerFormatError(
            f"{path}: format version {version} is newer than this capsight reads "
            f"({newest_version}). Upgrade capsight."
        )
    if missing := [key for key in keys if key not in header]:
        raise CapsightError(f"{path} is damaged: it has no {missing[0]}. {remedy}")
    return header


def read_if_sound(path: Path, newest_version: int, *keys: str) -> dict[str, Any] | None:
    """Reads a header, or gives None if it is damaged. A newer release's header is an error."""
    try:
        return read_versioned(path, newest_version, *keys)
    except NewerFormatError:
        raise
    except CapsightError:
        return None


@contextmanager
def replacing(path: Path, draft_name: str = "") -> Iterator[Path]:
    """Yields a draft file or folder to write, which then becomes `path` in one rename.

    A caller that holds a lock names the draft, so that one left by a kill is cleared next time.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(draft_name or f".{path.name[:200]}.{uuid.uuid4().hex[:12]}.tmp")
    _remove(draft)
    try:
        yield draft
        draft.replace(path)
    finally:
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    text = json.dumps(value, indent=indent, ensure_ascii=False) + "\n"
    write_atomically(path, text.encode(errors="backslashreplace"))


def file_digest(path: Path) -> str:
    """SHA-256. A large file's is remembered until its inode, size or times change."""
    with _explained(path), path.open("rb") as file:
        facts = os.fstat(file.fileno())
        # A write within one tick of the clock would leave the times as they are.
        is_settled = time.time() - facts.st_ctime > _SECONDS_TO_SETTLE
        if facts.st_size < _WORTH_REMEMBERING or not is_settled:
            return hashlib.file_digest(file, "sha256").hexdigest()
        stamp = (facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
        memo = user_cache() / "digests" / "-".join(map(str, stamp))
        with suppress(OSError, ValueError):
            if len(known := bytes.fromhex(memo.read_text())) == hashlib.sha256().digest_size:
                return known.hex()
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):
        write_atomically(memo, digest.encode())
        keep_newest(memo.parent, _DIGESTS_KEPT)
    return digest


def facts_digest(facts: object, length: int = 32) -> str:
    """A name for plain values, such as a cache's key, in so many hexadecimal digits."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:length]


def file_checksum(path: Path) -> int:
    """CRC-32: it finds damage, several times faster than a digest."""
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(2**20):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def flush_to_disk(*paths: Path) -> None:
    """Flushes paths so that they outlast a power cut. For a folder, that covers only names."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def link_file(source: str | Path, target: str | Path) -> None:
    """Copies a file that is never changed in place, by a hard link where there can be one."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


def link_or_copy(folder: Path, to: Path) -> None:
    """Copies a folder by `link_file`."""
    shutil.rmtree(to, ignore_errors=True)
    shutil.copytree(folder, to, copy_function=link_file)


def folder_digest(folder: Path, ignored: Collection[str] = ()) -> str:
    """SHA-256 over the names and contents of a folder's files, but for the subfolders named."""
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        if (name := path.relative_to(folder)).parts[0] not in ignored:
            digest.update(name.as_posix().encode())
            digest.update(bytes.fromhex(file_digest(path)))
    return digest.hexdigest()


def absolute(path: str) -> Path:
    """An absolute path that keeps its links, since a link is the path that its user means."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def original_base(base: Path, home: Path | None, *places: str | None) -> Path:
    """`home`, if these places in `base` are only links to its own. Messages then name those."""
    are_links = home and all(
        (base / place).resolve() == (home / place).resolve()
        for place in places
        if place and "://" not in place
    )
    return home if home and are_links else base


def user_cache() -> Path:
    if chosen := os.environ.get("CAPSIGHT_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "capsight"


def user_features() -> Path:
    return user_cache() / "features"


def keep_newest(folder: Path, count: int) -> None:
    """Bounds a cache: deletes all its entries but those that were written or touched last."""
    with suppress(FileNotFoundError):  # Another process may be doing the same.
        entries = (path for path in folder.iterdir() if not path.name.startswith("."))
        for path in sorted(entries, key=lambda path: path.stat().st_mtime_ns)[:-count]:
            _remove(path)


def replace_keeping_backup(path: Path, content: bytes, backup: Path) -> Path | None:
    """Writes a file. Returns where any different earlier content is kept: `backup`, numbered."""
    before, kept = read_bytes(path) if path.exists() else content, None
    if before != content:
        names = (backup.with_stem(f"{backup.stem}.{n}") if n > 1 else backup for n in count(1))
        kept = next(name for name in names if not name.exists() or read_bytes(name) == before)
        write_atomically(kept, before)
    write_atomically(path, content)
    return kept


def check_empty(out: Path) -> None:
    if out.is_file() or any(out.glob("*")):
        raise CapsightError(f"{out} exists and is not an empty folder. Give another --out.")
