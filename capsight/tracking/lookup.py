"""Which version an address means. The embedded store is read directly, as MLflow imports slowly."""

import re
import sqlite3
from contextlib import closing, suppress
from typing import Any, NamedTuple

from capsight.errors import CapsightError
from capsight.serving.version_folder import DIGEST_TAG
from capsight.tracking.address import StoreAddress

CANDIDATE = "candidate"
_ADDRESS = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))")
_ALIAS = "SELECT version FROM registered_model_aliases WHERE name = :name AND alias = :alias"
_VERSION = f"""
SELECT name, version, value, run_id, source, coalesce(storage_location, source)
FROM model_versions JOIN model_version_tags USING (name, version)
WHERE name = :name AND version = coalesce(:version, ({_ALIAS})) AND key = :tag
AND current_stage != 'Deleted_Internal'
"""


class StoredVersion(NamedTuple):
    name: str
    version: int
    digest: str
    """Of its bundle. Empty if capsight did not register it."""
    run_id: str | None
    source: str
    location: str
    """The URI of its files."""

    @property
    def address(self) -> str:
        return f"models:/{self.name}/{self.version}"


def parsed_address(address: str) -> dict[str, str]:
    """An address's `name`, and its `alias` or `version`."""
    if not (match := _ADDRESS.fullmatch(address)):
        raise CapsightError(f"{address}: expected models:/NAME@ALIAS or models:/NAME/VERSION.")
    return match.groupdict()


def logged_model_id(source: str | None) -> str | None:
    return source.removeprefix("models:/") if source and source.startswith("models:/m-") else None


def embedded_version(store: StoreAddress, address: str) -> StoredVersion | None:
    """The version, read from an embedded store. None on any fault, which MLflow explains."""
    wanted = parsed_address(address) | {"tag": DIGEST_TAG}
    store.check()
    row = _first_row(store, _VERSION, wanted)
    return row and StoredVersion(*row)


def candidate_version(store: StoreAddress, name: str) -> int | None:
    if store.database:
        row = _first_row(store, _ALIAS, {"name": name, "alias": CANDIDATE})
        return row and int(row[0])
    from capsight.tracking.store import open_store

    with open_store(store) as client:
        version = client.get_registered_model(name).aliases.get(CANDIDATE)
        return int(version) if version else None


def _first_row(store: StoreAddress, query: str, values: dict[str, str]) -> Any:
    if store.database and store.database.exists():
        with suppress(sqlite3.Error), closing(sqlite3.connect(store.database, timeout=20)) as db:
            return db.execute(query, values).fetchone()
    return None
