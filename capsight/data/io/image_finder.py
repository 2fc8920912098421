"""Finds the image that a dataset names, as whoever wrote the name meant it."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from urllib.parse import unquote

from capsight.data.images import has_image_suffix
from capsight.data.io.image_tree import ImageTree
from capsight.data.io.locations import Location, loose
from capsight.data.io.split_names import (
    Split,
    sibling_splits,
    split_in_path,
    split_named,
    split_of_folder,
)
from capsight.data.io.zips import ZipMember, as_folder
from capsight.errors import CapsightError

_URL = re.compile(r"(https?|s3|gs|gcs|az|abfs|hf)://(?!.*::)")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
# Label Studio serves a folder's files, and puts a hash in front of the name of an upload.
_SERVED_FROM_FOLDER = re.compile(r".*/data/local-files/\?d=(.+)")
_UPLOADED = re.compile(r"(?:.*/)?(?:upload/\d+|images(?:/\d+)?)/[0-9a-f]{8}-([^/]+)")
_SURE_SPLIT = re.compile(r"(?i)val(?!id\b)|test")

_Names = dict[str, tuple[str, ...]]


def is_fetched(name: str) -> bool:
    return _URL.match(name) is not None


class _NamesakesError(CapsightError):
    def __init__(self, name: str, files: list[Location]) -> None:
        super().__init__(
            f"The image {name} could be {files[0]} or {files[1]}. Give its full name in the "
            "dataset, or name the folder with --images or data.images."
        )
        self.files = files


class ImageFinder:
    """Looks in `expected`, in order, and then in the whole tree below `base`.

    `split` is that of the file which names the images, if it has one. Paths, but not bare names,
    may also start from `root`.
    """

    def __init__(
        self,
        base: Location,
        expected: Iterable[Location],
        split: Split | None = None,
        root: Location | None = None,
        tree: ImageTree | None = None,
    ) -> None:
        self._tree = tree or ImageTree(base)
        self._base, self._split, self._root = base, split, root
        named = list(dict.fromkeys(expected))
        # A web server may serve a folder's files without listing them.
        self._expected = named if base.fs else [f for f in named if f.is_dir()] or [base]
        self._remote_folders: dict[str, Location] = {}
        self._loose_names = lru_cache(256)(_by_loose_name)
        self._split_of_folder = lru_cache(4096)(self._folder_split)

    def find(self, name: str, split: Split | None = None) -> Location:
        """Where it is, or else where it should have been. `split` settles between namesakes."""
        if served := _SERVED_FROM_FOLDER.fullmatch(name):
            name = f"/{unquote(served[1])}"
        if is_fetched(name):
            return Location.of(name)
        name = name.replace("\\", "/").replace("\0", "")
        folder, _, file = name.rpartition("/")
        if folder in self._remote_folders and has_image_suffix(file):
            return self._remote_folders[folder] / file  # Asking first would double the requests.
        for loosely in (False, True):
            for spelling in self._spellings(name):
                if found := self._find(spelling, loosely, name, split):
                    if found.fs:
                        self._remote_folders[folder] = found.parent
                    return found
        return self._expected[0] / name

    def has(self, name: str) -> bool:
        """Whether the image lies with the dataset. No URL in it is asked for."""
        return bool(self.at_hand(name))

    def at_hand(self, name: str) -> list[Location]:
        """The files that the name could mean."""
        try:
            if not name or (is_fetched(name) and not _SERVED_FROM_FOLDER.fullmatch(name)):
                return []
            return [found] if (found := self.find(name)).is_file() else []
        except _NamesakesError as error:
            return error.files

    def split_of(self, image: Location) -> Split | None:
        """An image's split, by the folders between the base and it."""
        return self._split_of_folder((image.below(self._base) or "").rpartition("/")[0])

    def _folder_split(self, path: str) -> Split | None:
        above = self._base
        for name in filter(None, path.split("/")):
            if split_named(name):
                archives = [file.stem for file in above.files("*.zip")]
                siblings = sibling_splits([*above.listing()[0], *archives])
                bare = name.removesuffix(".zip")
                # Alone, `valid` or `dev` may be anything.
                if split := siblings.get(bare) or (
                    _SURE_SPLIT.search(bare) and split_of_folder(bare)
                ):
                    return split
            above = as_folder(above / name)
        return None

    def _spellings(self, name: str) -> Iterator[str]:
        yield name
        parts = name.split("/")
        for start in range(1, len(parts)):
            # A path on the machine where the dataset was made, or one through the base folder.
            if _ABSOLUTE.match(name) or loose(parts[start - 1]) == loose(self._base.name):
                yield "/".join(parts[start:])
        if uploaded := _UPLOADED.fullmatch(name):
            yield from (unquote(parts[-1]), unquote(uploaded[1]))

    def _find(self, name: str, loosely: bool, whole: str, split: Split | None) -> Location | None:
        for folder in (*self._expected, *([self._root] if self._root and "/" in name else ())):
            if found := self._matches(folder, name, loosely):
                break
        else:
            found = self._in_tree(name, whole) if loosely else []
        if len(found) > 1 and split:
            found = [path for path in found if self.split_of(path) == split] or found
        if len(found) > 1:
            raise _NamesakesError(name, found)
        return found[0] if found else None

    def _in_tree(self, name: str, whole: str) -> list[Location]:
        """The matching files nearest the top: deeper ones are thumbnails or old versions."""
        paths = [] if _ABSOLUTE.match(name) else self._tree.matches(name)
        paths = [path for path in paths if not self._is_of_another_split(path, whole)]
        depth = min((path.count("/") for path in paths), default=0)
        nearest = [path for path in paths if path.count("/") == depth]
        exact = [path for path in nearest if path.endswith(name)]
        return list(map(self._tree.location, exact or nearest))

    def _is_of_another_split(self, path: str, name: str) -> bool:
        """Whether a path leads through another split, where the same name is another picture."""
        *above, file = name.split("/")
        expected = split_in_path(reversed(above)) or self._split
        return expected in self._splits_with_folders and any(
            split_of_folder(folder) not in (None, expected) and folder not in file
            for folder in path.replace(".zip/", "/").split("/")[:-1][:2]
        )

    @cached_property
    def _splits_with_folders(self) -> set[Split]:
        names = (*(folder.name for folder in self._expected), *self._tree.top_folders)
        return set(filter(None, map(split_of_folder, names)))

    def _matches(self, folder: Location, name: str, loosely: bool) -> list[Location]:
        top, _, rest = name.partition("/")
        # `images/a.jpg` may mean `a.jpg` in images.zip.
        is_archive = isinstance(folder, ZipMember) and not folder.member
        if (
            is_archive
            and loose(top).removesuffix(".zip") == loose(folder.name)
            and not (folder / top).is_dir()
        ):
            name = rest
        file = folder / name
        if not loosely:
            return [file] if file.is_file() else []
        *above, last = name.split("/")
        if _ABSOLUTE.match(name) or {".", ".."} & set(above):
            folder, above = file.parent, []
        for part in filter(None, above):
            spelled = self._loose_names(folder)[0].get(loose(part), (part,))
            folder /= part if part in spelled else spelled[0]
        return [folder / real for real in self._loose_names(folder)[1].get(loose(last), ())]


def _by_loose_name(folder: Location) -> tuple[_Names, _Names]:
    """A folder's subfolders and images. Images are listed by stem too: 007 stands for 007.jpg."""
    folders, files = folder.listing()
    inner, images = _Names(), _Names()
    for real in folders:
        inner[loose(real)] = (*inner.get(loose(real), ()), real)
    for real in filter(has_image_suffix, files):
        for key in (loose(real), loose(os.path.splitext(real)[0])):
            images[key] = (*images.get(key, ()), real)
    return inner, images
