"""How a child process ended, as a file that names the error's type.

An exit status cannot carry it: DVC, torchrun and Ray each replace their child's with their own.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from capsight.errors import CapsightError, Paused, Pruned, ResourceError, TransientError
from capsight.utils.files import write_json
from capsight.utils.secrets import without_secrets

OUTCOME_FILE = "CAPSIGHT_OUTCOME_FILE"
"""The variable by which a parent asks a command for its outcome."""


class KilledError(TransientError):
    """The process began its work, and ended without a word."""


class RankLostError(TransientError):
    """What the other ranks see when one fails."""


_TYPES = (
    KeyboardInterrupt,
    RankLostError,
    TransientError,
    ResourceError,
    Pruned,
    Paused,
    CapsightError,
)


@contextlib.contextmanager
def recording_outcome(path: Path | None) -> Iterator[None]:
    def record(**outcome: str) -> None:
        with contextlib.suppress(OSError):  # On a full disk, the first error is the one to tell.
            if path:
                write_json(path, outcome)

    record(type=KilledError.__name__, message="It was killed.")
    try:
        yield
    except BaseException as error:
        kind = next((kind for kind in _TYPES if isinstance(error, kind)), None)
        message = str(error) if kind else f"{type(error).__name__}: {error}"
        record(type=(kind or CapsightError).__name__, message=without_secrets(message))
        raise
    record()


def recorded_error(path: Path) -> BaseException | None:
    """The child's error, or None if the process succeeded, or never began."""
    outcome = json.loads(path.read_bytes()) if path.exists() else {}
    kind = {kind.__name__: kind for kind in (*_TYPES, KilledError)}.get(outcome.get("type", ""))
    return kind(outcome["message"]) if kind else None
