"""Writes reviews and feedback into the corrections file, which the user may also edit."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from capsight.data.prepare.corrections import Correction, corrections_text, read_corrections
from capsight.utils.files import flush_to_disk, replace_keeping_backup, user_cache, write_atomically
from capsight.utils.locks import locked
from capsight.utils.terminal import Report


class CorrectionsFile:
    def __init__(self, path: Path, report: Report) -> None:
        self.path, self._report = path.resolve(), report

    def read(self) -> list[Correction]:
        return read_corrections(self.path) if self.path.exists() else []

    def change(self, is_replaced: Callable[[Correction], bool], new: Sequence[Correction]) -> None:
        """Replaces some corrections by new ones. They are on the disk when this returns."""
        with locked(user_cache() / "corrections.lock"):
            before = self.read()
            content = corrections_text([*(c for c in before if not is_replaced(c)), *new]).encode()
            if self.path.exists() and self.path.read_bytes() != corrections_text(before).encode():
                # It may hold more than is read, such as a column of notes.
                backup = self.path.with_stem(f"{self.path.stem}.replaced")
                if kept := replace_keeping_backup(self.path, content, backup):
                    self._report(f"{self.path} is written anew. The one before is in {kept}.")
            else:
                write_atomically(self.path, content)
            flush_to_disk(self.path, self.path.parent)


def as_cell(text: str) -> str:
    """One line without control characters, as it will be read back."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f\ufeff]", " ", text).split())
