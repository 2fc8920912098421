"""Files under a URL, moved whole. A transfer that fails, stalls or is corrupt is tried again."""

import errno
import hashlib
import pickle
import posixpath
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fsspec.callbacks import Callback

from capsight.data.io.file_errors import MissingFileError, RefusedFileError
from capsight.data.io.remote import explained, file_system
from capsight.errors import CapsightError, TransientError, explained_os_error
from capsight.utils.files import replacing
from capsight.utils.retries import Backoff
from capsight.utils.signed_urls import signed

ATTEMPTS, FIRST_PAUSE = 5, 0.5
PARTIAL = ".part"
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "oss"}
Result = TypeVar("Result")


class Digest(NamedTuple):
    algorithm: str
    value: str

    def matches(self, path: Path) -> bool:
        with path.open("rb") as file:
            found = hashlib.file_digest(
                file, lambda: hashlib.new(self.algorithm, usedforsecurity=False)
            )
        return found.hexdigest() == self.value


class _CorruptError(Exception):
    pass


class _AbandonedError(Exception):
    pass


class _Progress(Callback):  # type: ignore[misc]
    """Counts a transfer's bytes, and ends it at its next piece once it is abandoned."""

    is_abandoned = False

    def call(self, *_: Any, **__: Any) -> None:
        if self.is_abandoned:
            raise _AbandonedError


def _protocols(system: Any) -> set[str]:
    return {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)


@dataclass(frozen=True)
class Store:
    url: str
    """The store's URL, for messages."""
    pickled: bytes
    """The store's fsspec file system, which a forked worker must make anew."""
    root: str
    stall_seconds: float
    remedy: str = "Check the URL."
    """The advice for a file that is missing or wrong."""

    @classmethod
    def at(cls, url: str, stall_seconds: float) -> "Store":
        system, root = file_system(signed(url))
        return cls(url.partition("?")[0], pickle.dumps(system), root, stall_seconds)

    def within(self, folder: str) -> "Store":
        return replace(self, url=posixpath.join(self.url, folder), root=self._path(folder))

    def fetch(self, name: str, to: Path, digest: Digest | None = None) -> None:
        """`to` is whole and right, or absent."""

        def once(system: Any) -> None:
            # Each attempt has its draft, since an abandoned one may still be writing.
            with replacing(to, f"{to.name}.{uuid.uuid4().hex[:8]}{PARTIAL}") as draft:
                self._download(system, self._path(name), draft)
                if digest and not digest.matches(draft):
                    raise _CorruptError

        self._retried(name, once)

    def upload(self, file: Path, name: str) -> None:
        def once(system: Any) -> None:
            # An object store has no folders, and asking for one may make a bucket.
            if not _protocols(system) & _OBJECT_STORES:
                system.makedirs(posixpath.dirname(self._path(name)), exist_ok=True)
            system.put_file(str(file), self._path(name))

        self._retried(name, once)

    def files(self) -> list[str]:
        def once(system: Any) -> list[str]:
            system.invalidate_cache()
            return [posixpath.relpath(path, self.root) for path in system.find(self.root)]

        return self._retried("", once)

    def remove(self, folder: str) -> None:
        def once(system: Any) -> None:
            with suppress(FileNotFoundError):
                system.rm(self._path(folder), recursive=True)

        self._retried(folder, once)

    def _path(self, name: str) -> str:
        return posixpath.join(self.root, name).rstrip("/")

    def _download(self, system: Any, path: str, draft: Path) -> None:
        """Downloads a file, and abandons a stalled transfer: not every system times out."""
        outcome, progress, seen = Future[object](), _Progress(), (0, 0)
        # In parallel parts, s3fs shows no progress until up to 500 MiB have come.
        options = {"max_concurrency": 1} if "s3" in _protocols(system) else {}

        def run() -> None:
            try:
                outcome.set_result(system.get_file(path, str(draft), callback=progress, **options))
            except Exception as error:
                outcome.set_exception(error)
            if progress.is_abandoned:
                draft.unlink(missing_ok=True)

        threading.Thread(target=run, daemon=True).start()
        while not wait([outcome], self.stall_seconds).done:
            # Some file systems report no progress, and others make the whole file at once.
            before, seen = seen, (progress.value, draft.stat().st_size if draft.exists() else 0)
            if seen == before:
                progress.is_abandoned = True
                raise TimeoutError
        outcome.result()

    def _retried(self, name: str, action: Callable[[Any], Result]) -> Result:
        place, tried = posixpath.join(self.url, name), f"in {ATTEMPTS} tries"
        backoff = Backoff(ATTEMPTS, FIRST_PAUSE)
        while True:
            try:
                return action(pickle.loads(self.pickled))
            except _CorruptError:
                failure = CapsightError(f"{place} did not match its digest {tried}. {self.remedy}")
            except Exception as error:  # Each file system has exceptions of its own.
                failure = self._failure(place, tried, error)
            if (pause := backoff.after_failure()) is None:
                raise failure
            time.sleep(pause)

    def _failure(self, place: str, tried: str, error: Exception) -> CapsightError:
        """Raises those that another try would not mend."""
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            with explained_os_error():
                raise error
        found = explained(place, error)
        if isinstance(found, MissingFileError):
            raise CapsightError(f"{place} does not exist. {self.remedy}") from error
        if isinstance(found, RefusedFileError):
            raise found from error
        stalled = f"nothing came for {self.stall_seconds:g} s"
        cause = stalled if isinstance(error, TimeoutError) else getattr(found, "cause", found)
        return TransientError(
            f"{place} could not be transferred {tried}: {cause}. Nothing is skipped: run the same "
            "command again to resume."
        )
