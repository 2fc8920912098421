"""The promotion history, and the audit trail. Both survive a kill between any two writes.

A move is announced in tags, then made, then recorded. Whoever comes next finishes an announced
move if the alias is at its target, and else forgets it.
"""

import getpass
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion, RegisteredModel

from capsight.tracking.locking import registry_lock
from capsight.tracking.registry import CHAMPION
from capsight.tracking.store import every

Entry = dict[str, Any]

_HISTORY, _EARLIER, _ANNOUNCED, _AUDIT = "champions", "earlier_champions", "announced.", "audit."
_PROMOTING_ACTIONS = ("promoted", "forced", "restored")
_LONGEST_TAG, _LONGEST_HISTORY = 5000, 400


def audit_entry(action: str, **details: Any) -> Entry:
    when = datetime.now(UTC).strftime("%Y-%m-%dT%H-%M-%S.%fZ")
    entry = {"time": when, "user": _user(), "action": action}
    entry |= {
        k: value[:500] if isinstance(value, str) else value for k, value in details.items() if value
    }
    if len(json.dumps(entry)) > _LONGEST_TAG:
        failed = sum(not gate.passed for gate in details["gates"])
        entry["gates"] = f"{failed} of {len(details['gates'])} failed"
    return entry


def audit(client: MlflowClient, name: str, number: str, entry: Entry) -> None:
    client.set_model_version_tag(name, number, _AUDIT + entry["time"], json.dumps(entry))


def audit_trail(version: ModelVersion, model: RegisteredModel | None = None) -> list[Entry]:
    """A version's audit entries. With `model`, also that of a move not yet recorded."""
    entries = [json.loads(text) for key, text in version.tags.items() if key.startswith(_AUDIT)]
    unrecorded = _made(model).get(str(version.version)) if model else None
    entries += [unrecorded] if unrecorded and unrecorded not in entries else []
    return sorted(entries, key=lambda entry: entry["time"])


class Champions:
    """A registered model's champions, oldest first. Use it only while the model's lock is held."""

    def __init__(self, client: MlflowClient, name: str, check_lock: Callable[[], None]) -> None:
        self._client, self._name, self._check_lock = client, name, check_lock
        model = client.get_registered_model(name)
        self.current = _champion(model)
        versions = every(client.search_model_versions, f"name = {model.name!r}")
        self._existing = {str(version.version): version for version in versions}
        self.history: list[str] = (
            json.loads(model.tags[_HISTORY])
            if _HISTORY in model.tags
            else self._history_from_audit(model)
        )
        self._record(_made(model))
        self._forget(_announced(model))
        if self.current and self.history[-1:] != [self.current]:
            audit(
                client,
                name,
                self.current,
                audit_entry("found as champion", reason="moved outside capsight"),
            )
            self._store([*self.history, self.current])

    def before(self) -> str | None:
        """The last champion before this one that has not been deleted."""
        return next(
            (
                number
                for number in reversed(self.history)
                if number != self.current and number in self._existing
            ),
            None,
        )

    def move(self, to: str, arrival: Entry, departure: Entry) -> None:
        entries = {self.current: departure, to: arrival} if self.current else {to: arrival}
        self._store(self.history)
        for number, entry in entries.items():
            self._client.set_registered_model_tag(
                self._name, _ANNOUNCED + number, json.dumps(entry)
            )
        self._check_lock()
        self._client.set_registered_model_alias(self._name, CHAMPION, to)
        self.current = to
        self._record(entries)
        self._forget(entries)

    def _record(self, entries: dict[str, Entry]) -> None:
        """Writes a move to the audit trail and the history. Repeating it changes nothing."""
        if not (entries and self.current):
            return
        for number in entries.keys() & self._existing.keys():
            audit(self._client, self._name, number, entries[number])
        history = list(self.history)
        while (
            entries[self.current]["action"] == "restored"
            and self.current in history[:-1]
            and history[-1] != self.current
        ):
            history.pop()
        self._store(history if history[-1:] == [self.current] else [*history, self.current])

    def _forget(self, entries: dict[str, Entry]) -> None:
        for number in entries:
            self._client.delete_registered_model_tag(self._name, _ANNOUNCED + number)

    def _store(self, history: list[str]) -> None:
        self.history = history[-_LONGEST_HISTORY:]
        self._client.set_registered_model_tag(self._name, _HISTORY, json.dumps(self.history))

    def _history_from_audit(self, model: RegisteredModel) -> list[str]:
        """The first release kept the earlier champions only. The audit trail has the last."""
        history = json.loads(model.tags.get(_EARLIER, "[]"))
        promoted = sorted(
            (entry["time"], number)
            for number, version in self._existing.items()
            for entry in audit_trail(version)
            if entry["action"] in _PROMOTING_ACTIONS
        )
        return history + [number for _, number in promoted[-1:] if history[-1:] != [number]]


@contextmanager
def locked_champions(client: MlflowClient, name: str) -> Iterator[Champions]:
    with registry_lock(client, name) as check:
        yield Champions(client, name, check)


def _champion(model: RegisteredModel) -> str | None:
    return str(model.aliases[CHAMPION]) if CHAMPION in model.aliases else None


def _announced(model: RegisteredModel) -> dict[str, Entry]:
    tags = model.tags.items()
    return {k.removeprefix(_ANNOUNCED): json.loads(v) for k, v in tags if k.startswith(_ANNOUNCED)}


def _made(model: RegisteredModel) -> dict[str, Entry]:
    entries = _announced(model)
    return (
        entries
        if entries.get(_champion(model) or "", {}).get("action") in _PROMOTING_ACTIONS
        else {}
    )


def _user() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):
        return "unknown"  # A container's user may have no name.
