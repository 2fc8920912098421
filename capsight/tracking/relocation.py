"""MLflow records absolute paths. These follow an embedded store that was moved or copied."""

import sqlite3
from pathlib import Path
from urllib.parse import unquote, urlsplit

_FOLDER = "/mlruns/"
_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def relocate(database: sqlite3.Connection, home: Path) -> None:
    """Rewrites the stored paths in one transaction, but for experiments with files elsewhere."""
    new, earlier = home.as_uri() + _FOLDER, set[str]()
    for number, location in database.execute(
        "SELECT experiment_id, artifact_location FROM experiments"
    ).fetchall():
        before, found, name = (location or "").rpartition(_FOLDER)
        is_local = found and before.startswith(("/", "file:"))
        if (
            is_local
            and (number == 0 or (home / "mlruns" / unquote(name)).exists())
            and _path(before) != home
        ):
            earlier.add(before)
    with database:
        for before in earlier:
            for table, column in _COLUMNS:
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"new": new, "old": before + _FOLDER},
                )
            # What `capsight lineage` says to clone.
            for table in ("tags", "model_version_tags") if not _path(before).exists() else ():
                database.execute(
                    f"UPDATE {table} SET value = ? WHERE key = 'git.repository' AND value = ?",
                    (str(home), str(_path(before))),
                )


def _path(location: str) -> Path:
    return Path(unquote(urlsplit(location).path) if location.startswith("file:") else location)
