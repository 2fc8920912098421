"""All that the trainer knows of tracking."""

import time
from collections.abc import Callable, Mapping
from typing import Protocol


class Logger(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...


class Progress:
    """Whole lines, which read as well in Prefect's logs as in a terminal."""

    def __init__(self, total_steps: int, report: Callable[[str], None]) -> None:
        self._total_steps, self._report = total_steps, report
        self._started = time.monotonic()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        place = f"step {step}/{self._total_steps}"
        if "train/loss" in metrics:
            left = round((time.monotonic() - self._started) * (self._total_steps / step - 1))
            self._report(
                f"{place}  loss {metrics['train/loss']:.3f}  "
                f"{metrics['train/images_per_second']:.1f} images/s  "
                f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
            )
        if "val/loss" in metrics:
            self._report(f"{place}  validation loss {metrics['val/loss']:.3f}")
