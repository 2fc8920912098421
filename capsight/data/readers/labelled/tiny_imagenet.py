"""Tiny ImageNet: `train/WNID/images/`, and `val/images/` with `val_annotations.txt`."""

from collections import Counter
from collections.abc import Iterator

from capsight.data.images import has_image_suffix
from capsight.data.io.lines import numbered_lines
from capsight.data.io.locations import Location
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Problem, Record, Sample, Source

_LABELS = "val_annotations.txt"


def claims(inventory: Inventory) -> Iterator[Claim]:
    finding = Finding(Evidence.LABELS, f"it has train/, and val/ with {_LABELS}")
    for file in (inventory.root / name for name in inventory.names(_LABELS)):
        top = file.parent.parent
        # Many people sort val/ into class folders, and leave that file behind.
        if top.child("train").is_dir() and any(map(has_image_suffix, _images(file).listing()[1])):
            yield Claim([top], finding, (_LABELS, "wnids.txt", "words.txt"), seen=file)


def _images(labels: Location) -> Location:
    return labels.parent.child("images")


def read(request: Request) -> Source:
    (root,), labels, encoding = request.files, request.seen, request.config.encoding
    folders = root.child("train").folders()
    numbers = {folder.name: number for number, folder in enumerate(folders)}

    def records() -> Iterator[Record]:
        for number, folder in enumerate(folders):
            for prefix, names in folder.walk():
                for name in (prefix + name for name in names if has_image_suffix(name)):
                    image = folder / name
                    yield Sample(f"train/{folder.name}/{name}", image, str(image), labels=(number,))
        images = _images(labels)
        for line, text in numbered_lines(labels, encoding):
            origin, (name, wnid, *_) = f"{labels}, line {line}", [*text.split(), "", ""]
            if wnid in numbers:
                key = f"val/images/{name}"
                yield Sample(key, images / name, origin, "val", labels=(numbers[wnid],))
            elif name:
                yield Problem(origin, f"its class {wnid[:40]!r} has no folder in train")

    classes = _in_words(list(numbers), root, encoding)
    return Source("tiny_imagenet", records, frozenset({"train", "val"}), [root], "classes", classes)


def _in_words(wnids: list[str], root: Location, encoding: str | None) -> list[str]:
    """Each class's first synonym, so that the names serve as prompts."""
    lines = (line for file in root.files("words.txt") for _, line in numbered_lines(file, encoding))
    words = {wnid: text.split(",")[0] for wnid, _, text in (line.partition("\t") for line in lines)}
    names = [words.get(wnid) or wnid for wnid in wnids]
    counts = Counter(names)
    return [n if counts[n] == 1 else f"{n} ({wnid})" for n, wnid in zip(names, wnids, strict=True)]


READER = Reader(read, claims=claims)
