"""Exponential backoff, for transfers that are tried again."""

from dataclasses import dataclass


@dataclass
class Backoff:
    attempts: int
    first_pause: float
    failures: int = 0

    def after_failure(self, made_progress: bool = False) -> float | None:
        """The seconds to pause, or None if no attempt is left. Progress starts the count again."""
        self.failures = 1 if made_progress else self.failures + 1
        is_exhausted = self.failures >= self.attempts
        return None if is_exhausted else self.first_pause * 2 ** (self.failures - 1)
