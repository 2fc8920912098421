"""Images that carry their captions, in the XMP that photo libraries write into them."""

from collections.abc import Iterator
from contextlib import suppress

from PIL import Image

from capsight.config.sections.data import SourceConfig
from capsight.data.images import has_image_suffix
from capsight.data.io.column_names import usual_captions
from capsight.data.io.image_tree import sample_walk
from capsight.data.io.locations import Location
from capsight.data.io.split_names import folder_splits
from capsight.data.io.xml_files import xmp_record
from capsight.data.readers.inventory import Claim, Evidence, Finding, Inventory
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Record, Sample, Source
from capsight.data.text.appearance import looks_like
from capsight.errors import CapsightError, TransientError

_FOLDERS_LOOKED_AT, _IMAGES_OF_EACH = 8, 4


def claims(inventory: Inventory) -> Iterator[Claim]:
    root, config = inventory.root, inventory.config
    if config.format == "auto" and (inventory.labelled or root.fs):
        return
    prefixes = [prefix for prefix, folder in inventory.folders.items() if folder.images]
    said = []
    for prefix in prefixes[:: len(prefixes) // _FOLDERS_LOOKED_AT + 1]:
        names = list(filter(has_image_suffix, (root / prefix).listing()[1]))
        step = (
            len(names)
            // (_IMAGES_OF_EACH * _FOLDERS_LOOKED_AT // min(len(prefixes), _FOLDERS_LOOKED_AT))
            + 1
        )
        said += [_captions(root / prefix / name, config) for name in names[::step]]
    texts = [captions[0] for captions in said if captions]
    # Some cameras write their own name as every photograph's description.
    is_described = 2 * len(texts) >= len(said) and len(set(texts)) > len(texts) / 2
    if (is_described and not looks_like(texts)) or (said and config.format != "auto"):
        yield Claim([root], Finding(Evidence.EMBEDDED, "images have captions in their XMP"))


def read(request: Request) -> Source:
    (root,) = request.files
    splits = folder_splits(
        at for at, names in sample_walk(root) if any(map(has_image_suffix, names))
    )

    def records() -> Iterator[Record]:
        for prefix, names in sample_walk(root):
            for name in filter(has_image_suffix, names):
                image, split = root / prefix / name, splits.get(prefix) or "train"
                yield Sample(
                    prefix + name, image, str(image), split, _captions(image, request.config)
                )

    return Source("xmp", records, frozenset(split or "train" for split in splits.values()), [root])


def _captions(image: Location, config: SourceConfig) -> tuple[str, ...]:
    """The captions in an image's header. A damaged file is reported when it is packed."""
    try:
        with image.open(seekable=True) as file, suppress(Exception), Image.open(file) as opened:
            record = xmp_record(opened.info["xmp"].decode())
            return tuple(filter(None, usual_captions(record, config)))
    except CapsightError as error:
        if isinstance(error, TransientError):
            raise
    return ()


READER = Reader(read, claims=claims)
