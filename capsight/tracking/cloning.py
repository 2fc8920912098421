"""A clone of a workspace on this machine begins with a copy of that workspace's embedded store."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

from capsight.tracking.address import StoreAddress
from capsight.utils.locks import locked
from capsight.utils.terminal import report


def copy_from_origin(store: StoreAddress) -> None:
    """Copies the origin's store once: a store that its user has moved away is not brought back."""
    if (database := store.database) is None or database.exists():
        return
    home, state = database.parent, database.with_name(".capsight")
    if (
        (state / "copied").exists()
        or not (origin := _origin(home))
        or not (origin / database.name).is_file()
    ):
        return
    with locked(state / "mlflow.lock"):
        if database.exists():
            return
        report(f"Copying the runs and versions of {origin}")
        StoreAddress(origin).check()
        (draft := state / "mlflow-copy.db").unlink(missing_ok=True)
        # The database first, since its files are written before it names them.
        with (
            closing(sqlite3.connect(origin / database.name)) as theirs,
            closing(sqlite3.connect(draft)) as copy,
        ):
            theirs.backup(copy)
        if (origin / "mlruns").is_dir():
            shutil.copytree(origin / "mlruns", home / "mlruns", dirs_exist_ok=True)
        draft.rename(database)
        (state / "copied").touch()


def _origin(home: Path) -> Path | None:
    def git(*command: str) -> str:
        done = subprocess.run(
            ["git", *command], cwd=home, capture_output=True, text=True, errors="surrogateescape"
        )
        return done.stdout.strip("\n")

    url = git("remote", "get-url", "origin") if shutil.which("git") else ""
    place = Path(unquote(url.removeprefix("file://")) if url.startswith("file://") else url)
    if not place.is_absolute():
        return None
    return (place.parent if place.name == ".git" else place) / git("rev-parse", "--show-prefix")
