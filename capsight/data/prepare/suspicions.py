"""One check of the result, whatever the format: does it look like what its user meant?"""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from capsight.data.io.split_names import sibling_splits, split_of_folder
from capsight.data.samples import Source
from capsight.data.text.appearance import looks_like, usual_length
from capsight.errors import printable

FLAT_LEVELS = 8
"""An image that spans fewer of the 255 steps from black to white shows next to nothing."""
_MANY_FLAT = 0.1
_FEW_TEXTS = 10
_NOT_CLASSES = {"images", "image", "img", "masks", "mask", "labels", "annotations", "thumbnails"}


def is_flat(image: Image.Image) -> bool:
    ends = np.array(image.getextrema())
    return bool((ends[:, 1] - ends[:, 0]).max() < FLAT_LEVELS)


def caption_fault(captions: Sequence[str]) -> str:
    """Why no model could learn from these captions, if none could. A handful proves nothing."""
    if len(captions) < _FEW_TEXTS or not (kind := looks_like(captions)):
        return ""
    examples = ", ".join(repr(text[:40]) for text in list(dict.fromkeys(captions))[:3])
    return printable(
        f"The captions are {kind}, such as {examples}, and describe no image. Choose the real "
        "ones with --caption-column (data.caption_column) or --format. If the model is meant to "
        "read such codes from the images, set data.code_captions to true."
    )


def about_captions(captions: Sequence[str]) -> Iterator[str]:
    """Warnings about captions, from a sample that is spread over the dataset."""
    distinct = list(dict.fromkeys(captions))
    examples = ", ".join(repr(text[:40]) for text in distinct[:3])
    are_few = len(distinct) <= _FEW_TEXTS and 5 * len(distinct) <= len(captions)
    are_short = (
        len(captions) >= 4 and 2 * len(distinct) <= len(captions) and usual_length(captions) <= 2
    )
    if kind := looks_like(captions):
        yield (
            f"The captions look like {kind}, such as {examples}. If they are not the captions, "
            "choose others with --caption-column or --format."
        )
    elif captions and (are_few or are_short):
        yield (
            f"The captions look like a few repeated labels: {len(captions):,} of them hold only "
            f"{len(distinct):,} texts, such as {examples}. For labels, give --label-column."
        )


def about_classes(source: Source) -> Iterator[str]:
    classes = source.classes
    if len(classes) == 1 and source.kind == "classes":
        yield f"The only class is {classes[0]}. Choose other labels with --label-column."
    siblings = sibling_splits(classes)
    splits = [name for name in classes if split_of_folder(name) or name in siblings]
    # One alone may be the vehicle, or the opposite of `invalid`.
    if len(splits) > 1 or {name.lower() for name in splits} - {"train", "valid"}:
        yield (
            f"Classes are named like splits: {', '.join(splits[:4])}. Lay the images out as "
            "SPLIT/CLASS/IMAGE, or choose other labels with --label-column or --format."
        )
    if len(classes) <= 4 and (parts := [name for name in classes if name.lower() in _NOT_CLASSES]):
        yield (
            f"Classes are named like the parts of a dataset: {', '.join(parts)}. Give the file "
            "that holds its captions or labels."
        )
    counts = Counter(map(_spelling, classes))
    # Single letters, such as A and a, are classes of their own in handwriting.
    if twins := [name for name in classes if counts[_spelling(name)] > 1 and len(name) > 1]:
        yield (
            f"Some classes differ in their spelling at most: {', '.join(twins[:4])}. If they are "
            "one class, give them one name."
        )


def _spelling(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())


def about_images(flat: int, images: int) -> Iterator[str]:
    if flat > _MANY_FLAT * images:
        yield (
            f"{flat:,} of {images:,} images come out flat, as nearly one colour. Look at them; "
            "for more than 8 bits, set data.pixels.low and data.pixels.high."
        )
