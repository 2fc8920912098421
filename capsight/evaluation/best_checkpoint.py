"""Keeps the best weights so far, on disk, so that a restart does not forget them."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from capsight.config.sections.tasks import KeepBestConfig
from capsight.errors import CapsightError, suggestion
from capsight.inference.bundle import Bundle
from capsight.utils.files import flush_to_disk, read_versioned, write_json

FORMAT_VERSION = 1
_RECORD = "best.json"
_REMEDY = "Delete it, and the best weights are chosen among the steps still to come."


class BestCheckpoint:
    def __init__(self, folder: Path, config: KeepBestConfig) -> None:
        self._folder, self._sign = folder, 1 if config.better == "higher" else -1
        self.metric, self._identity = config.metric, config.model_dump()
        self.best: dict[str, Any] | None = None
        if (folder / _RECORD).exists():
            stored = read_versioned(
                folder / _RECORD, FORMAT_VERSION, "value", "bundle", remedy=_REMEDY
            )
            self.best = stored if stored.items() >= self._identity.items() else None

    def offer(self, step: int, metrics: Mapping[str, float], bundle: Bundle) -> bool:
        """Export the bundle if it beats the best. A tie does not, and NaN never does."""
        if self.metric not in metrics:
            raise CapsightError(
                f"keep_best.metric: there is no {self.metric}. {suggestion(self.metric, metrics)}"
            )
        value = metrics[self.metric]
        if not math.isfinite(value) or (
            self.best and self._sign * (value - self.best["value"]) <= 0
        ):
            return False
        # Beside the last best, which stays whole until the record points here.
        stored = self._folder / _RECORD
        taken = read_versioned(stored, FORMAT_VERSION)["bundle"] if stored.exists() else ""
        name, other = ("b", "a") if taken == "a" else ("a", "b")
        shutil.rmtree(self._folder / name, ignore_errors=True)
        bundle.save_progress(self._folder / name)
        flush_to_disk(*(self._folder / name).iterdir())
        self.best = {**self._identity, "step": step, "value": value, "bundle": name}
        write_json(stored, {"format_version": FORMAT_VERSION, **self.best})
        flush_to_disk(stored)
        shutil.rmtree(self._folder / other, ignore_errors=True)
        return True

    def is_stale(self, step: int, steps: int) -> bool:
        """Whether nothing has been better for so many steps."""
        return bool(self.best and step - self.best["step"] >= steps)

    def load(self, trained: Bundle) -> Bundle:
        """`trained` has the frozen weights, which were not stored; it may be changed."""
        if self.best is None:
            raise CapsightError(
                f"{self.metric} was NaN at every check, so there are no best weights."
            )
        return trained.restored(self._folder / self.best["bundle"])
