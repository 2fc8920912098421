"""DVC's errors as ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from dvc.exceptions import DvcException
from dvc.lock import LockError

from capsight.errors import CapsightError, TransientError, causes


@contextmanager
def explained_dvc_error() -> Iterator[None]:
    try:
        yield
    except DvcException as error:
        chain = [cause for cause in causes(error) if isinstance(cause, DvcException | OSError)]
        is_busy = any(isinstance(cause, LockError) for cause in chain)
        raise (TransientError if is_busy else CapsightError)(": ".join(map(str, chain))) from error
