"""Finding the files that a dataset refers to."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from capsight.errors import CapsightError


def visible_files(folder: Path, *patterns: str) -> list[Path]:
    matches = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(path for path in matches if not path.name.startswith("."))


def image_path(folder: Path, name: str) -> Path:
    return folder / name.replace("\\", "/")


def image_folder(candidates: Sequence[Path], names: Iterable[str], listed_in: Path) -> Path:
    """The first candidate that holds any of the first images named."""
    first_names = list(islice(names, 200))
    if not first_names:
        raise CapsightError(f"{listed_in}: this file lists no images. Check that it is complete.")
    for folder in candidates:
        if any(image_path(folder, name).is_file() for name in first_names):
            return folder
    raise CapsightError(
        f"{listed_in}: its images, such as {first_names[0]}, were not found. "
        f"Put them in {candidates[0]}."
    )
