"""Labelled images as `[SPLIT/]CLASS/IMAGE`, in a folder or in archives."""

from collections.abc import Collection, Iterator

from capsight.data.images import may_be_image
from capsight.data.io.image_tree import sample_walk
from capsight.data.io.locations import Location, loose
from capsight.data.io.split_names import (
    Split,
    are_splits,
    split_depths,
    split_named,
    split_of_folder,
)
from capsight.data.io.tars import TAR_NAMES, tar_files
from capsight.data.io.zips import as_folder
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Problem, Record, Sample, Source
from capsight.errors import CapsightError

_LAYOUT = (
    "Lay labelled images out as CLASS/IMAGE or SPLIT/CLASS/IMAGE, put captions beside their "
    "images, or unpack a tar archive of any other format."
)

_Path = tuple[str, ...]


def claims(inventory: Inventory) -> Iterator[Claim]:
    with_images = [prefix for prefix, claim in inventory.folders.items() if prefix and claim.images]
    if with_images:
        places = _places([tuple(prefix.split("/")[:-1]) for prefix in with_images])
        classes = {label for _, label in places.values()}
        are_classes = len(classes) > 1 and not are_splits(classes)
        why = f"its images lie in {len(classes):,} folders, such as {min(classes)}"
        evidence = Evidence.FOLDERS if are_classes else Evidence.NONE
        yield Claim([inventory.root], Finding(evidence, why))
    else:
        # Only reading them whole would tell.
        finding = Finding(Evidence.NONE, "it is an archive of folders")
        yield from inventory.claims((*TAR_NAMES, "*.zip"), lambda _: finding, are_shards=True)


def read(request: Request) -> Source:
    is_archive = not request.files[0].is_dir()
    is_streamed = is_archive and not as_folder(request.files[0]).is_dir()

    def images() -> Iterator[tuple[Location, str, Location | bytes | None]]:
        for file in request.files:
            if not (folder := as_folder(file)).is_dir():
                yield from ((file, n, content) for n, content in tar_files(file) if may_be_image(n))
                continue
            for prefix, names in sample_walk(folder):
                for name in (prefix + name for name in names if may_be_image(name)):
                    yield file, name, folder / name

    folders = {(file, _folders(name)) for file, name, _ in images()}
    by_path = _places({path for _, path in folders if path})
    places: dict[tuple[Location, _Path], tuple[Split, str]] = {
        (file, path): (entry[0] or (request.split_of(file) if is_archive else "train"), entry[1])
        for file, path in folders
        if (entry := by_path.get(path))
    }
    numbers = _numbers(places.values(), request)

    def records() -> Iterator[Record]:
        for file, name, image in images():
            origin, place = f"{file}/{name}", places.get((file, _folders(name)))
            if place is None:
                yield Problem(origin, "it is in no class's folder", loses_image=False)
            elif image is None:
                yield Problem(origin, "it is a link; pack with `tar --hard-dereference`")
            else:
                yield Sample(name, image, origin, place[0], labels=(numbers[place[1]],))

    return Source(
        "class_folders",
        records,
        frozenset(split for split, _ in places.values()),
        request.files,
        "classes",
        list(numbers)[: max(numbers.values()) + 1],
        holds_images=is_streamed,
    )


def _folders(name: str) -> _Path:
    return tuple(name.split("/")[:-1])


def _numbers(places: Collection[tuple[Split, str]], request: Request) -> dict[str, int]:
    """The training split's names come first; another split may spell them in another case."""
    file, names = request.files[0], {label for _, label in places}
    trained = sorted({label for split, label in places if split == "train"} or names)
    if are_splits(names) and request.config.format == "auto":
        raise CapsightError(
            f"{file}: {' and '.join(sorted(names))} are splits, and hold no class folders, "
            f"captions or labels. {_LAYOUT}"
        )
    if len(names) < 2:
        raise CapsightError(f"{file}: found no captions and no two classes. {_LAYOUT}")
    numbers = {label: number for number, label in enumerate(trained)}
    loosely = {loose(label): number for label, number in numbers.items()}
    for label in sorted(names - set(numbers)):
        if loose(label) not in loosely:
            raise CapsightError(
                f"{file}: class {label} is in the test split only. Add training images for it."
            )
        numbers[label] = loosely[loose(label)]
    return numbers


def _places(paths: Collection[_Path]) -> dict[_Path, tuple[Split | None, str]]:
    """Each folder's split and class."""
    # `train` is also a vehicle, so it is a split only with classes below it.
    above = {path: path[:-1] for path in paths}
    depths = split_depths(above.values())
    depths = depths or {
        folder_path: at
        for folder_path in above.values()
        for at, name in reversed(list(enumerate(folder_path)))
        if split_of_folder(name)
    }
    inner = {
        path: path[depths[folders] + 1 :] for path, folders in above.items() if folders in depths
    }
    if inner:
        # Archives are often unpacked into a folder of their own name: seg_train/seg_train/.
        bare = {
            p: parts[1:] if parts[1:] and parts[0] == p[-len(parts) - 1] != "train" else parts
            for p, parts in inner.items()
        }
        depth = _shared_depth(bare.values())
        return {p: (split_named(p[-len(parts) - 1]), bare[p][depth]) for p, parts in inner.items()}
    depth = _shared_depth(paths)
    is_class_first = all(len(path) > depth + 1 and split_of_folder(path[-1]) for path in paths)
    return {p: (split_of_folder(p[-1]) if is_class_first else None, p[depth]) for p in paths}


def _shared_depth(paths: Collection[_Path]) -> int:
    """How many folders they all begin with, such as `images`. None is left without one."""
    depth, most = 0, min(map(len, paths), default=0) - 1
    while depth < most and len({path[depth] for path in paths}) == 1:
        depth += 1
    return depth


READER = Reader(read, claims=claims)
