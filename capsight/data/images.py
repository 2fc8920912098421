"""Finds images, and decodes any of them to upright 8-bit RGB."""

import io
import os
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from capsight.errors import CapsightError

ImageInput = str | os.PathLike[str] | bytes | Image.Image
# Not all that Pillow registers, which includes .pdf and .h5.
_SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}


class UnreadableImageError(CapsightError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}. Replace or remove it."


def is_image_name(name: PurePosixPath) -> bool:
    is_litter = any(part.startswith((".", "__MACOSX")) for part in name.parts)
    return not is_litter and name.suffix.lower() in _SUFFIXES


def images_under(folder: Path) -> list[PurePosixPath]:
    """Relative to the folder, and sorted."""
    names = (
        PurePosixPath(Path(parent, file).relative_to(folder).as_posix())
        for parent, _, files in os.walk(folder, followlinks=True)
        for file in files
    )
    return sorted(filter(is_image_name, names))


def open_image(source: ImageInput, name: str | None = None) -> Image.Image:
    if isinstance(source, Image.Image):
        return _upright_rgb(source)
    name = name or ("the image" if isinstance(source, bytes) else os.fspath(source))
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return _upright_rgb(image)
    except UnidentifiedImageError as error:
        raise UnreadableImageError(name, "not an image in a known format") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or f"damaged image ({error})"
        raise UnreadableImageError(name, cause) from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values rather than scaling them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
