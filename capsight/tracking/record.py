"""A training run's record as files, which DVC carries wherever it carries the model."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from capsight.config.documents import flatten
from capsight.errors import CapsightError
from capsight.utils.files import read_versioned, write_json

FORMAT_VERSION = 1
EVENT_LOG_TAG = "capsight.spool_id"
"""Names a run even before MLflow has heard of it."""
PUBLISHED_TAG = "published_model"
"""On the run of a download that was registered untrained: its `hf:` address."""
WEIGHTS_TAG = "started_from."
"""A tag's prefix, before a part of the model. The tag names that part's starting weights."""
_HEADER = "record.json"


def as_text(settings: Mapping[str, Any]) -> dict[str, str]:
    """Dotted keys, and values spelled as in params.yaml."""
    return {k: v if isinstance(v, str) else json.dumps(v) for k, v in flatten(settings).items()}


@dataclass
class TrainingRecord:
    parameters: dict[str, str]
    tags: dict[str, str]
    run_id: str = ""
    curves: dict[str, list[dict[str, float]]] = field(default_factory=lambda: defaultdict(list))
    """Rows by group: the metric `val/loss` is the column `loss` of the group `val`."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            group, column = name.split("/", 1)
            rows = self.curves[group]
            if not rows or rows[-1]["step"] != step:
                rows.append({"step": step})
            rows[-1][column] = value

    def points(self) -> Iterator[tuple[str, int, float]]:
        for group, rows in self.curves.items():
            for row in rows:
                for column in row.keys() - {"step"}:
                    yield f"{group}/{column}", int(row["step"]), row[column]

    def save(self, folder: Path) -> None:
        header = {"run_id": self.run_id, "parameters": self.parameters, "tags": self.tags}
        write_json(folder / _HEADER, {"format_version": FORMAT_VERSION, **header})
        for group, rows in self.curves.items():
            with (folder / f"{group}.csv").open("w", newline="") as file:
                table = csv.DictWriter(file, list(dict.fromkeys(k for row in rows for k in row)))
                table.writeheader()
                table.writerows(rows)

    @classmethod
    def load(cls, folder: Path) -> "TrainingRecord":
        header = read_versioned(folder / _HEADER, FORMAT_VERSION, "parameters", "tags", "run_id")
        record = cls(header["parameters"], header["tags"], header["run_id"])
        for path in sorted(folder.glob("*.csv")):
            with path.open(newline="") as file:
                try:
                    record.curves[path.stem] = [
                        {column: float(value) for column, value in row.items() if value}
                        for row in csv.DictReader(file)
                    ]
                except (ValueError, TypeError, csv.Error) as error:
                    raise CapsightError(
                        f"{path} is damaged. Run `dvc checkout --force`."
                    ) from error
        return record
