"""Labelled images as `train/CLASS/IMAGE` and `test/CLASS/IMAGE`, in a folder or a tar file."""

import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from capsight.data.images import images_under, is_image_name
from capsight.data.samples import Sample, Source
from capsight.errors import CapsightError

_LAYOUT = "Lay it out as train/CLASS/IMAGE and test/CLASS/IMAGE, in a folder or a tar file."


def read_class_folders(path: Path) -> Source:
    if not path.exists():
        raise CapsightError(f"{path} does not exist. Give the path of a labelled dataset.")
    found: dict[str, list[tuple[str, str, Path | bytes]]] = {"train": [], "test": [], "val": []}
    for name, image in _folder_entries(path) if path.is_dir() else _tar_entries(path):
        start = next((i for i, part in enumerate(name.parts[:-2]) if part in found), None)
        if start is not None:
            found[name.parts[start]].append((name.parts[start + 1], str(name), image))
    entries = {"train": found["train"], "test": found["test"] or found["val"]}

    classes = sorted({label for label, _, _ in entries["train"]})
    if len(classes) < 2 or not entries["test"]:
        raise CapsightError(f"{path}: found no two classes with a train and test split. {_LAYOUT}")
    if unknown := sorted({label for label, _, _ in entries["test"]} - set(classes)):
        raise CapsightError(
            f"{path}: class {unknown[0]} is in the test split only. Add training images for it."
        )
    class_ids = {label: index for index, label in enumerate(classes)}
    splits = {
        split: [
            Sample(name, image, f"{path}/{name}", labels=(class_ids[label],))
            for label, name, image in sorted(rows, key=lambda row: row[1])
        ]
        for split, rows in entries.items()
    }
    return Source("class_folders", splits, classes)


def _folder_entries(folder: Path) -> Iterator[tuple[PurePosixPath, Path | bytes]]:
    return ((name, folder / name) for name in images_under(folder))


def _tar_entries(path: Path) -> Iterator[tuple[PurePosixPath, Path | bytes]]:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                if (
                    member.isfile()
                    and is_image_name(name)
                    and (file := archive.extractfile(member))
                ):
                    yield name, file.read()
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise CapsightError(f"{path}: this is not a whole tar file. {_LAYOUT}") from error
