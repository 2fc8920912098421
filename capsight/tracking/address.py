"""Where an MLflow store is. Finding out does not import MLflow."""

import os
import re
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from capsight.errors import CapsightError
from capsight.tracking.relocation import relocate
from capsight.utils.secrets import without_credentials

PUBLISHED = "hf:"
"""The beginning of a published model's address."""


def is_registry_address(model: str) -> bool:
    return model.startswith("models:/")


def model_name(address: str) -> str:
    """The registered model that an address names, by an alias or by a version."""
    return re.split("[/@]", address.removeprefix("models:/"))[0]


def sqlite_uri(database: Path, driver: str = "sqlite") -> str:
    """A database's URI. Receipts store this text, so only what SQLAlchemy decodes is escaped."""
    path = re.sub(r"%(?=[0-9A-Fa-f]{2})", "%25", str(database)).replace("?", "%3F")
    return f"{driver}:///{path}"


@dataclass(frozen=True)
class StoreAddress:
    home: Path | None
    """The workspace, whose embedded store is used unless MLFLOW_TRACKING_URI names another."""

    @property
    def database(self) -> Path | None:
        """The embedded store's file, under MLflow's default name. None for any other store."""
        embedded = self.home and self.home / "mlflow.db"
        named = os.environ.get("MLFLOW_TRACKING_URI")
        return embedded if embedded and (not named or named == sqlite_uri(embedded)) else None

    @property
    def is_still_to_be_made(self) -> bool:
        """Whether this is the embedded store, and nothing has been recorded yet."""
        return bool(self.database and not self.database.exists())

    @property
    def uri(self) -> str:
        if self.database:
            return sqlite_uri(self.database)
        if not (named := os.environ.get("MLFLOW_TRACKING_URI")):
            raise CapsightError(
                "There is no registry here. Work in the workspace that trained the model, "
                "or set MLFLOW_TRACKING_URI."
            )
        return named

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    def __str__(self) -> str:
        return without_credentials(self.uri)

    def check(self, thoroughly: bool = False) -> None:
        """Checks any embedded store, thoroughly page by page, and follows a moved workspace."""
        if not (self.database and self.database.exists()):
            return
        try:
            with closing(sqlite3.connect(self.database, timeout=20)) as database:
                query = "PRAGMA quick_check(1)" if thoroughly else "SELECT 'ok'"
                tables = database.execute("SELECT name FROM sqlite_master").fetchall()
                (finding,) = database.execute(query).fetchone() if tables else ("it is empty",)
                if finding == "ok":
                    relocate(database, self.database.parent)
        except sqlite3.OperationalError:
            return  # Busy, or not ours to read: whatever opens it will say so.
        except sqlite3.DatabaseError as error:
            raise self.damaged(error) from error
        if finding != "ok":
            raise self.damaged(" ".join(finding.split()))

    def damaged(self, cause: object) -> CapsightError:
        return CapsightError(
            f"{self.database or self}: MLflow's database is damaged ({cause}). Restore it from a "
            "backup, or move it away: `capsight run` then registers the current model again."
        )
