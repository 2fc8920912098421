"""The files and folders among a user's images that are no samples."""

import os
import re
from collections.abc import Collection

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_LITTER = re.compile(
    r"(?is)\..*|~\$.*|__macosx|__pycache__|thumbs\.db|desktop\.ini|lost\+found"
    r"|system volume information|[#@$].*(recycle|trash|snapshot|eadir|thumb).*"
)
_MASK = r"(?:(?:seg(?:mentation)?|binary|gt)?[_ -]?masks?|segmentations?|trimaps?|ground_?truth|gt)"
_MASK_FOLDER = re.compile(f"(?i){_MASK}|segmentation(?:class|object)")
_MASK_STEM = re.compile(rf"(?is)(.+?)[_.-]{_MASK}(?:_\d+)?")


def is_litter(name: str) -> bool:
    """What file managers, file servers, editors and notebooks leave in folders."""
    return any(map(_LITTER.fullmatch, name.split("/")))


def may_hold_masks(folder: str) -> bool:
    """Whether the name suggests masks. That counts only beside one of `IMAGE_FOLDERS`."""
    return _MASK_FOLDER.fullmatch(folder) is not None


def masks_among(images: Collection[str]) -> set[str]:
    """The images that are masks of others, such as `a_mask.png` beside `a.jpg`."""
    stems = {name: os.path.splitext(name)[0] for name in images}
    named = {
        name: found[1] for name, stem in stems.items() if (found := _MASK_STEM.fullmatch(stem))
    }
    known = set(stems.values()) if named else ()
    return {name for name, image in named.items() if image in known}
