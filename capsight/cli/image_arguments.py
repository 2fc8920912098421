"""IMAGE arguments: files, and folders of them."""

from collections.abc import Iterable
from pathlib import Path

from capsight.data.images import images_under
from capsight.errors import CapsightError


def image_paths(arguments: Iterable[str]) -> list[Path]:
    """In the order given; a folder stands for all the images under it, by name."""
    paths = []
    for path in map(Path, arguments):
        if not path.exists():
            raise CapsightError(f"{path} does not exist. Give image files, or folders of them.")
        found = [path / name for name in images_under(path)] if path.is_dir() else [path]
        if not found:
            raise CapsightError(f"{path} holds no images. Check the path.")
        paths += found
    return paths
