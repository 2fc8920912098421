"""Which files of one format are one dataset: its splits, its numbered parts, its folders."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

from capsight.data.io.split_names import Split, split_in_path, split_named, without_split

# Years are not parts: COCO 2014 and 2017 hold the same images.
_PART = re.compile(r"(?<![0-9a-z])(?=[a-f]*\d)[0-9a-f]{8,}|(?<!\d)(?!20[0-3]\d(?!\d))\d+")
_HOLDERS = ("annotations", "data")


def family(path: str) -> tuple[str, Split]:
    """Files with the same are taken to be alike."""
    *folders, name = ["", *path.split("/")]
    split = split_named(folders[-1]) or split_named(name) or split_in_path(reversed(folders))
    is_coco_val = name.startswith(("captions", "instances")) and "val" in name
    return _PART.sub("", name), split or ("val" if is_coco_val else "train")


def is_shard(name: str) -> bool:
    return _PART.search(name) is not None


def series(name: str) -> str:
    """A name that a dataset's files share, whatever their split and number."""
    return without_split(_PART.sub("", name)).lower()


def datasets(
    paths: Sequence[str], wrappers: Sequence[str], with_images: Set[str], are_shards: bool
) -> Iterator[list[str]]:
    """`wrappers` and `with_images` are folders, as prefixes such as `a/b/`."""
    above_images = {image[: at.end()] for image in with_images for at in re.finditer("/", image)}
    top = next(
        wrapper for wrapper in reversed(wrappers) if all(p.startswith(wrapper) for p in paths)
    )
    by_home, beside_images = defaultdict[str, list[str]](list), list[str]()
    for path in paths:
        *folders, _ = path.removeprefix(top).split("/")
        home = "/".join(n for n in folders if n.lower() not in _HOLDERS and not split_named(n))
        folder = re.sub(r"(?i)(?<![^/])annotations/$", "", path[: path.rfind("/") + 1])
        (beside_images if home and folder in above_images else by_home[home]).append(path)
    # A file in each folder of images. One of the same name above them is for the images up there.
    above = {_name(path) for path in by_home.get("", ())}
    if above and any(path[: path.rfind("/") + 1] in with_images for path in by_home[""]):
        by_home[""] += [path for path in beside_images if _name(path) in above]
        beside_images = [path for path in beside_images if _name(path) not in above]
    for group in by_home.values():
        places = [(family(path.removeprefix(top))[1], path) for path in group]
        yield from [sorted(group)] if are_shards else _without_rivals(places)
    if beside_images:
        yield from _without_rivals([(path.rpartition("/")[0], path) for path in beside_images])


def _without_rivals(places: Sequence[tuple[str, str]]) -> Iterator[list[str]]:
    """Groups the files: all as one, unless one split or folder holds differently named files."""
    names = {(place, family(path)[0]) for place, path in places}
    is_one = len(names) == len({place for place, _ in names})
    groups = defaultdict[str, list[str]](list)
    for _, path in places:
        groups["" if is_one else series(_name(path))].append(path)
    # `train` goes with both `dev_seen` and `dev_unseen`, which have no training file of theirs.
    held_out = [path for _, path in places if family(path)[1] != "train"]
    trained = [group for group in groups.values() if not set(group) <= set(held_out)]
    is_lone = len(trained) == 1 and all(split_named(_name(p)) == "train" for p in trained[0])
    yield from [trained[0] + held_out] if is_lone else groups.values()


def _name(path: str) -> str:
    return path.rpartition("/")[2]
