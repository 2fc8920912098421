"""Finds images, and decodes any of them to upright 8-bit RGB."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from capsight.errors import CapsightError
from capsight.utils.limits import MAX_PIXELS

ImageInput = str | os.PathLike[str] | bytes | Image.Image
# Not all that Pillow registers, which includes .pdf and .h5.
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"}
_SUFFIXES |= {".tif", ".tiff", ".pgm", ".ppm"}
# Photographs that Pillow cannot read. In a dataset they are reported, not passed over.
_OTHER_PHOTOGRAPHS = {".heic", ".heif", ".jxl", ".cr2", ".nef", ".arw", ".dng"}
_NOT_IMAGES = {".txt", ".text", ".caption", ".md", ".json", ".jsonl", ".xml", ".xmp", ".csv"}
_NOT_IMAGES |= {".tsv", ".yaml", ".yml", ".html", ".pdf", ".ini", ".py", ".npy", ".npz"}
_NOT_IMAGES |= {".dvc", ".zip"}
_QUARTER_TURNS = (5, 6, 7, 8)


class UnreadableImageError(CapsightError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}. Replace or remove it."


def has_image_suffix(name: str) -> bool:
    suffix = name[name.rfind(".") :].partition("?")[0].lower()
    return suffix in _SUFFIXES or suffix in _OTHER_PHOTOGRAPHS


def may_be_image(name: str) -> bool:
    """Among images, a file with a wrong suffix or none is taken for one."""
    stem, suffix = os.path.splitext(name.rpartition("/")[2].lower())
    return suffix not in _NOT_IMAGES and (bool(suffix) or stem not in ("readme", "license"))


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


def image_paths(given: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """In the order given; a folder stands for all the images under it, by name."""
    paths = []
    for path in map(Path, given):
        if not path.exists():
            raise CapsightError(f"{path} does not exist. Give image files, or folders of them.")
        found = [path / name for name in images_under(path)] if path.is_dir() else [path]
        if not found:
            raise CapsightError(f"{path} holds no images. Check the path.")
        paths += found
    return paths


def open_image(source: ImageInput, name: str | None = None) -> Image.Image:
    if isinstance(source, Image.Image):
        return _upright_rgb(ImageOps.exif_transpose(source))
    with _opened(source, name) as image:
        return _upright_rgb(image)


def open_reduced(content: bytes, shorter_side: int) -> tuple[Image.Image, tuple[int, int]]:
    """The image, which a JPEG gives faster at a fraction of its size, and its full upright size."""
    return open_to_suit(content, lambda *_: shorter_side)


def open_to_suit(
    content: bytes, shorter_side: Callable[[int, int], int]
) -> tuple[Image.Image, tuple[int, int]]:
    """The same, where the side that is needed depends on the full size."""
    with _opened(content, None) as image:
        width, height = image.size
        if (
            image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            and image.format != "TIFF"
        ):
            width, height = height, width
        image.draft(None, (shorter_side(width, height),) * 2)
        return _upright_rgb(image), (width, height)


def encode_pixels(rgb: NDArray[np.uint8]) -> bytes:
    """As PPM, which loses nothing and costs nothing."""
    return b"P6 %d %d 255\n" % (rgb.shape[1], rgb.shape[0]) + rgb.tobytes()


@contextmanager
def _opened(source: str | os.PathLike[str] | bytes, name: str | None) -> Iterator[Image.Image]:
    name = name or ("the image" if isinstance(source, bytes) else os.fspath(source))
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.format == "EPS":
                raise UnidentifiedImageError  # Pillow would run Ghostscript on it.
            yield image
    except UnidentifiedImageError as error:
        raise UnreadableImageError(name, "not an image in a known format") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(name, f"over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Each of Pillow's decoders fails in ways of its own.
        cause = getattr(error, "strerror", None) or f"damaged image ({error})"
        raise UnreadableImageError(name, cause) from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    """It may change the image that it is given."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values rather than scaling them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F" and np.asarray(image).max() <= 1:
        image = image.point(lambda value: value * 255)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
