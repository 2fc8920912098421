"""The index of each served model: built beside the others, and searched as a snapshot.

A snapshot is a folder of hard links, so an update can compact the index under no running query.
"""

import os
import shutil
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from capsight.api.parameters import Device, Overrides
from capsight.api.session import Session
from capsight.errors import CapsightError
from capsight.search import index
from capsight.search.index_reader import Index
from capsight.service.served_model import ServedIndex, ServedModel
from capsight.utils.files import keep_newest, link_file
from capsight.utils.locks import is_held, locked

_SNAPSHOTS, _IN_USE, _OTHER_MODELS_KEPT = ".snapshots", "lock", 4


@dataclass
class Indexes:
    session: Session
    folder: Path
    source: str | None
    """The source to follow. Without one, only other programs update the index."""
    reading: Overrides | None
    device: Device
    _snapshots: Path | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        if not (self.source or index.is_index(self.folder)):
            raise CapsightError(
                f"{self.folder} is not an index. Make one with `capsight index`, or add --source."
            )
        with ExitStack() as stack:
            if not self.folder.exists() or os.access(self.folder, os.W_OK):
                for other in (self.folder / _SNAPSHOTS).glob("*"):
                    if not is_held(other / _IN_USE):  # Its service was killed.
                        shutil.rmtree(other, ignore_errors=True)
                self._snapshots = self.folder / _SNAPSHOTS / uuid.uuid4().hex
                stack.callback(shutil.rmtree, self._snapshots, ignore_errors=True)
                stack.enter_context(locked(self._snapshots / _IN_USE))
            yield

    def has_changed(self, served: ServedModel) -> bool:
        return not served.index or served.index.headers != self._headers(served)

    def update(self, served: ServedModel) -> None:
        """Brings the model's index up to date, and gives it to the model if it has changed."""
        folder = index.index_for(self.folder, served.model.digest)
        if self.source or folder != self.folder:
            self._build(served, folder)
        if self.has_changed(served):
            served.index = self._snapshot(served, folder)

    def _build(self, served: ServedModel, folder: Path) -> None:
        source, reading = (self.source, self.reading) if self.source else ("", {})
        if index.is_index(self.folder) and "table" in index.read_index_header(self.folder):
            stored_source, stored_reading = index.source_of(self.folder)
            source, reading = source or stored_source, reading or stored_reading
        self.session.index(served.model.name, source, folder, reading=reading, device=self.device)
        if folder != self.folder:
            folder.touch()
            keep_newest(folder.parent, _OTHER_MODELS_KEPT)

    def _snapshot(self, served: ServedModel, folder: Path) -> ServedIndex:
        if not self._snapshots:  # A read-only index is searched where it is.
            return ServedIndex(Index(folder, served.model.digest), self._headers(served))
        copy = self._snapshots / uuid.uuid4().hex
        with locked(folder / index.LOCK):
            headers = self._headers(served)
            hidden = shutil.ignore_patterns(".*", index.LOCK)
            shutil.copytree(folder, copy, ignore=hidden, copy_function=link_file)
        try:
            rows = Index(copy, served.model.digest, folder)
        except CapsightError:
            shutil.rmtree(copy, ignore_errors=True)
            raise
        weakref.finalize(rows, shutil.rmtree, copy, ignore_errors=True)
        return ServedIndex(rows, headers)

    def _headers(self, served: ServedModel) -> tuple[str, str]:
        folder = index.index_for(self.folder, served.model.digest)
        return index.header_text(self.folder), index.header_text(folder)
