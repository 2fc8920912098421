"""Which version is the candidate now. Every run asks, so the embedded store is read directly."""

import sqlite3
from contextlib import closing, suppress

from capsight.tracking.address import StoreAddress

CANDIDATE = "candidate"
_QUERY = "SELECT version FROM registered_model_aliases WHERE name = ? AND alias = ?"


def candidate_version(store: StoreAddress, name: str) -> int | None:
    if store.database:
        # Importing MLflow would double the time of a run that has nothing to do.
        with suppress(sqlite3.Error), closing(sqlite3.connect(store.database, timeout=20)) as db:
            row = db.execute(_QUERY, (name, CANDIDATE)).fetchone()
            return row and int(row[0])
        return None
    from capsight.tracking.store import open_store

    with open_store(store) as client:
        version = client.get_registered_model(name).aliases.get(CANDIDATE)
        return int(version) if version else None
