"""A lock for everyone who uses a registry, made of tags on the registered model.

MLflow has no compare-and-set. So each process announces itself with a tag of its own, and then
looks for others: of two that do so at once, at least one sees the other, and steps back.
"""

import itertools
import random
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from capsight.errors import TransientError
from capsight.utils.locks import is_held, locked

SECONDS_TO_EXPIRE = 60.0
"""How long a lock lasts without a heartbeat. A dead local holder is noticed at once."""
_BEATS_TO_EXPIRE = 6


def _marker(tag: str) -> Path:
    return Path(tempfile.gettempdir(), f"capsight-{tag.rpartition('.')[2]}.lock")


class _Others:
    def __init__(self, client: MlflowClient, name: str, our_tag: str) -> None:
        self._client, self._name, self._our_tag = client, name, our_tag
        # By our own clock, since theirs may differ.
        self._first_seen: dict[tuple[str, str], float] = {}

    def are_there(self) -> bool:
        purpose, found = self._our_tag.rpartition(".")[0], False
        for tag, beat in self._client.get_registered_model(self._name).tags.items():
            if tag == self._our_tag or tag.rpartition(".")[0] != purpose:
                continue
            if self._is_dead(tag, beat):
                self._client.delete_registered_model_tag(self._name, tag)
                with suppress(OSError):
                    _marker(tag).unlink()
            else:
                found = True
        return found

    def _is_dead(self, tag: str, beat: str) -> bool:
        with suppress(OSError):  # It may be another user's.
            if _marker(tag).exists():
                return not is_held(_marker(tag))
        now = time.monotonic()
        return now - self._first_seen.setdefault((tag, beat), now) > SECONDS_TO_EXPIRE


@contextmanager
def registry_lock(
    client: MlflowClient, name: str, purpose: str = "model"
) -> Iterator[Callable[[], None]]:
    """Holds the lock, and yields a check that it is still held, to call just before a write."""
    our_tag = f"lock.{purpose}.{uuid.uuid4().hex}"
    others = _Others(client, name, our_tag)
    released = threading.Event()
    dice = random.SystemRandom()

    def check() -> None:
        if our_tag not in client.get_registered_model(name).tags:
            raise TransientError(
                f"The lock on the model {name} expired while this process was stalled. Try again."
            )

    def keep_alive() -> None:
        for beat in itertools.count(1):
            if released.wait(SECONDS_TO_EXPIRE / _BEATS_TO_EXPIRE):
                return
            with suppress(MlflowException, TransientError):
                check()
                client.set_registered_model_tag(name, our_tag, beat)

    heart = threading.Thread(target=keep_alive, daemon=True)
    with locked(_marker(our_tag)):
        try:
            while True:
                if not others.are_there():
                    client.set_registered_model_tag(name, our_tag, 0)
                    if not others.are_there():
                        break
                    client.delete_registered_model_tag(name, our_tag)
                time.sleep(dice.uniform(0.05, 0.5))
            heart.start()
            yield check
        finally:
            released.set()
            if heart.is_alive():
                heart.join()
            # If the store is down, the marker stays to say that the tag is dead.
            with suppress(MlflowException):
                client.delete_registered_model_tag(name, our_tag)
                _marker(our_tag).unlink(missing_ok=True)
