"""A run's checkpoints behind a URL, so that its hosts need share no folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from capsight.data.streaming.store import Digest, Store
from capsight.errors import CapsightError, TransientError
from capsight.training.checkpoints import (
    FORMAT_VERSION,
    HEADER,
    damage_in,
    newest_first,
    newest_sound,
)
from capsight.utils.files import read_versioned
from capsight.utils.locks import locked
from capsight.utils.terminal import Report


@dataclass(frozen=True)
class RemoteCheckpoints:
    store: Store
    """The store of this run alone."""
    folder: Path
    """Where this host keeps its own."""
    keep: int

    def upload(self, checkpoint: Path) -> None:
        """The header goes last: without it, a folder there is not taken for a checkpoint."""
        for file in sorted(checkpoint.iterdir(), key=lambda path: path.name == HEADER):
            self.store.upload(file, f"{checkpoint.name}/{file.name}")
        for old in [name for name in self._names() if name <= checkpoint.name][self.keep :]:
            self.store.remove(old)

    def newest(self, report: Report) -> Path | None:
        """The newest checkpoint, local or uploaded. Afterwards it is in both places."""
        here = newest_sound(self.folder, report)
        for name in self._names():
            if here and name < here.name:
                break
            try:
                return self.fetched(name)
            except TransientError:
                raise
            except CapsightError as error:
                report(f"warning: an uploaded checkpoint is skipped. {error}")
        if here:
            self.upload(here)
        return here

    def fetched(self, name: str) -> Path:
        """The ranks of a host take turns, and only the first of them fetches it."""
        final, draft = self.folder / name, self.folder / "fetching"
        with locked(self.folder / "lock"):
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            self.store.fetch(f"{name}/{HEADER}", draft / HEADER)
            header = read_versioned(draft / HEADER, FORMAT_VERSION, "sha256", remedy="Remove it.")
            is_here = final.is_dir() and not damage_in(final)
            if is_here and (final / HEADER).read_bytes() == (draft / HEADER).read_bytes():
                shutil.rmtree(draft)
                return final
            for file, digest in header["sha256"].items():
                local_name = Path(file).name
                self.store.fetch(
                    f"{name}/{local_name}", draft / local_name, Digest("sha256", digest)
                )
            for stale in (final, *newest_first(self.folder)[self.keep :]):
                shutil.rmtree(stale, ignore_errors=True)
            return draft.rename(final)

    def clear(self) -> None:
        self.store.remove("")

    def _names(self) -> list[str]:
        found = (name.rpartition("/") for name in self.store.files())
        return sorted((folder for folder, _, file in found if file == HEADER), reverse=True)
