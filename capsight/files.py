"""Reading text as people save it, and writing files that are whole or absent."""

import codecs
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from capsight.errors import CapsightError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CapsightError(f"{path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    """Decode UTF-8, marked UTF-16 or UTF-32, or Windows-1252; every line ends in a bare LF."""
    raw = read_bytes(path)
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), None)
    if encoding is None:
        # One valid multi-byte character shows a damaged UTF-8 file, not a Windows-1252 one.
        encoding = "cp1252" if raw.decode("utf-8", errors="ignore").isascii() else "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise CapsightError(
            f"{path}, line {line}: the text is not valid {encoding}. Save the file as UTF-8."
        ) from error
    if "\0" in text:
        raise CapsightError(f"{path}: this is not a text file. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CapsightError(
            f"{path}, line {error.lineno}, column {error.colno}: invalid JSON ({error.msg}). "
            "Correct the file, or fetch it again if it was cut short."
        ) from error


def read_versioned(path: Path, newest_version: int) -> dict[str, Any]:
    """Read the JSON header of one of our stored formats."""
    header = read_json(path)
    version = header.get("format_version") if isinstance(header, dict) else None
    if not isinstance(version, int):
        raise CapsightError(f"{path}: no format_version, so capsight did not write this file.")
    if version > newest_version:
        raise CapsightError(
            f"{path}: format version {version} is newer than this capsight reads "
            f"({newest_version}). Upgrade capsight."
        )
    return header


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())


def file_digest(path: Path) -> str:
    return hashlib.sha256(read_bytes(path)).hexdigest()


def folder_digest(folder: Path) -> str:
    """SHA-256 over the names and contents of a folder's files."""
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            digest.update(path.relative_to(folder).as_posix().encode())
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
