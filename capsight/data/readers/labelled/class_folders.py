"""Labelled images as `[SPLIT/]CLASS/IMAGE`, in a folder or in tar files."""

from collections.abc import Iterator
from itertools import islice

from capsight.data.images import has_image_suffix, may_be_image
from capsight.data.io.locations import Location
from capsight.data.io.tars import tar_files
from capsight.data.readers.request import SPLIT_WORDS, Reader, Request
from capsight.data.samples import Problem, Record, Sample, Source, Split
from capsight.errors import CapsightError

_LAYOUT = (
    "Lay labelled images out as CLASS/IMAGE or SPLIT/CLASS/IMAGE, put captions beside their "
    "images, or unpack an archive of any other format."
)
_FOLDERS_LOOKED_AT = 50


def find(root: Location) -> list[Location]:
    folders = islice(root.walk(), 1, _FOLDERS_LOOKED_AT)
    return [root] if any(any(map(has_image_suffix, names)) for _, names in folders) else []


def read(request: Request) -> Source:
    is_archive = not request.files[0].is_dir()

    def images() -> Iterator[tuple[Location, str, Location | bytes | None]]:
        for file in request.files:
            if is_archive:
                yield from ((file, n, content) for n, content in tar_files(file) if may_be_image(n))
                continue
            for prefix, names in file.walk():
                for name in (prefix + name for name in names if may_be_image(name)):
                    yield file, name, file / name

    folders = {(file, name.rpartition("/")[0]) for file, name, _ in images()}
    places = _places(request, folders, is_archive)
    classes = sorted({label for _, label in places.values()})
    trained = {label for split, label in places.values() if split == "train"}
    if len(classes) < 2:
        raise CapsightError(f"{request.files[0]}: found no captions and no two classes. {_LAYOUT}")
    if trained and (unknown := sorted(set(classes) - trained)):
        raise CapsightError(
            f"{request.files[0]}: class {unknown[0]} is in the test split only. "
            "Add training images for it."
        )
    numbers = {label: number for number, label in enumerate(classes)}

    def records() -> Iterator[Record]:
        for file, name, image in images():
            origin, place = f"{file}/{name}", places.get((file, name.rpartition("/")[0]))
            if place is None:
                yield Problem(origin, "it is in no class's folder", loses_image=False)
            elif image is None:
                yield Problem(origin, "it is a link; pack with `tar --hard-dereference`")
            else:
                yield Sample(name, image, origin, place[0], labels=(numbers[place[1]],))

    splits = frozenset(split for split, _ in places.values())
    return Source(
        "class_folders", records, splits, request.files, "classes", classes, holds_images=is_archive
    )


def _places(
    request: Request, folders: set[tuple[Location, str]], is_archive: bool
) -> dict[tuple[Location, str], tuple[Split, str]]:
    """Each folder's split and class."""
    parts = {folder: folder[1].split("/") for folder in folders if folder[1]}
    places: dict[tuple[Location, str], tuple[Split, str]] = {}
    for folder, names in parts.items():
        # `train` is also a vehicle, so it is a split only with classes below it.
        start = next((i for i, name in enumerate(names[:-1]) if name.lower() in SPLIT_WORDS), None)
        if start is not None:
            places[folder] = SPLIT_WORDS[names[start].lower()], names[start + 1]
    if places:
        return places
    # Below whatever folders they all share.
    depth = 0
    while parts and len({tuple(n[: depth + 1]) for n in parts.values()}) == 1:
        if any(len(names) == depth + 1 for names in parts.values()):
            break
        depth += 1
    return {
        folder: (request.split_of(folder[0]) if is_archive else "train", names[depth])
        for folder, names in parts.items()
    }


READER = Reader(read)
