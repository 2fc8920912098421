"""All that the trainer knows of tracking."""

import time
from collections.abc import Mapping
from typing import Protocol

from capsight.utils.terminal import Report, as_clock


class Logger(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...


class ProgressLogger:
    """Whole lines, which read as well in Prefect's logs as in a terminal."""

    def __init__(self, total_steps: int, report: Report, watched: str = "") -> None:
        self._watched = watched if watched != "val/loss" else ""
        self._total_steps, self._report = total_steps, report
        self._first: tuple[int, float] | None = None

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        place = f"step {step}/{self._total_steps}"
        if "train/loss" in metrics:
            rate = metrics["train/images_per_second"]
            self._first = first, started = self._first or (step, time.monotonic())
            each = (time.monotonic() - started) / max(1, step - first)
            clock = f"  {as_clock(each * (self._total_steps - step))} left" * (step > first)
            self._report(f"{place}  loss {metrics['train/loss']:.3f}  {rate:.1f} images/s{clock}")
        if "val/loss" in metrics:
            top1 = f", top-1 {metrics['val/top1']:.1%}" if "val/top1" in metrics else ""
            self._report(f"{place}  validation loss {metrics['val/loss']:.3f}{top1}")

        if self._watched in metrics:
            self._report(f"{place}  {self._watched} {metrics[self._watched]:.4g}")
