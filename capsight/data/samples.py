"""What every reader gives."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Sample:
    key: str
    """The image's name in its dataset."""
    image: Path | bytes
    origin: str
    """The file and place that mention it, for messages."""
    captions: tuple[str, ...] = ()
    labels: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Problem:
    """Something in the source that was left out."""

    origin: str
    cause: str
    loses_image: bool

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause}"


@dataclass
class Source:
    format: str
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def add_captioned(
        self, split: str, key: str, image: Path, origin: str, captions: list[str]
    ) -> None:
        """Add an image with its non-empty captions, noting what is left out."""
        kept = tuple(caption.strip() for caption in captions if caption.strip())
        if not kept:
            self.problems.append(Problem(origin, f"{key} has no caption", loses_image=True))
            return
        empty = Problem(origin, f"{key} has an empty caption", loses_image=False)
        self.problems.extend([empty] * (len(captions) - len(kept)))
        self.splits.setdefault(split, []).append(Sample(key, image, origin, kept))


def stable_fraction(text: str) -> float:
    """A number in [0, 1) that depends on the text alone."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48
