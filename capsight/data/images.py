"""Finds images, and decodes any of them to upright 8-bit RGB."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from capsight.data.deep_images import (
    PNG,
    DeepImage,
    UnusableError,
    check_size,
    decode_deep,
    of_pillow,
)
from capsight.data.litter import is_litter
from capsight.data.pixel_range import MISSING_GREY, PixelRange
from capsight.errors import CapsightError, FileError
from capsight.utils.extras import install_command
from capsight.utils.limits import MAX_PIXELS

ImageInput = str | os.PathLike[str] | bytes | Image.Image
Size = tuple[int, int]
# Not all that Pillow registers, which includes .pdf and .h5.
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"}
_SUFFIXES |= {".tif", ".tiff", ".pgm", ".ppm"}
_HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# Photographs that Pillow cannot read. In a dataset they are reported, not passed over.
_OTHER_PHOTOGRAPHS = {*_HEIC_SUFFIXES, ".jxl", ".cr2", ".nef", ".arw", ".dng"}
_NOT_IMAGES = {".txt", ".text", ".caption", ".md", ".json", ".jsonl", ".xml", ".xmp", ".csv"}
_NOT_IMAGES |= {".tsv", ".yaml", ".yml", ".html", ".pdf", ".ini", ".py", ".npy", ".npz"}
_NOT_IMAGES |= {".dvc", ".zip", ".cls", ".xlsx", ".parquet"}
_QUARTER_TURNS = (5, 6, 7, 8)
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP", b"eXIf", b"tIME", b"pHYs")


class UnreadableImageError(FileError):
    remedy = "Replace or remove it."


def has_image_suffix(name: str) -> bool:
    suffix = name[name.rfind(".") :].partition("?")[0].lower()
    return suffix in _SUFFIXES or suffix in _OTHER_PHOTOGRAPHS


def may_be_image(name: str) -> bool:
    """Among images, a file with a wrong suffix or none is taken for one."""
    stem, suffix = os.path.splitext(name.rpartition("/")[2].lower())
    return suffix not in _NOT_IMAGES and (bool(suffix) or stem not in ("readme", "license"))


def is_image_name(name: PurePosixPath) -> bool:
    suffix = name.suffix.lower()
    return not is_litter(str(name)) and (
        suffix in _SUFFIXES or (suffix in _HEIC_SUFFIXES and _reads_heic())
    )


@cache
def _reads_heic() -> bool:
    if not find_spec("pillow_heif"):
        return False
    import pillow_heif

    pillow_heif.register_heif_opener()
    return True


def images_under(folder: Path) -> list[PurePosixPath]:
    """The images' paths from the folder, sorted. Links are followed, but never in a circle."""
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        above = {path.resolve() for path in (Path(parent), *Path(parent).parents)}
        folders[:] = [name for name in folders if Path(parent, name).resolve() not in above]
        prefix = PurePosixPath(Path(parent).relative_to(folder).as_posix())
        names += [prefix / file for file in files]
    return sorted(filter(is_image_name, names))


def image_paths(given: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The image files in the order given; a folder stands for all the images under it, by name."""
    paths = []
    for path in map(Path, given):
        if not path.exists():
            raise CapsightError(f"{path} does not exist. Give image files, or folders of them.")
        found = [path / name for name in images_under(path)] if path.is_dir() else [path]
        if not found:
            raise CapsightError(f"{path} holds no images. Check the path.")
        paths += found
    return paths


def open_image(
    source: ImageInput, name: str | None = None, pixel_range: PixelRange | None = None
) -> Image.Image:
    """`pixel_range` is for deep images. Without one, they get the range of their type."""
    if isinstance(source, Image.Image):
        source.load()
        turned = source.copy() if _orientation(source) == 1 else _upright(source)
        deep = of_pillow(turned) if pixel_range else None
        return pixel_range.to_rgb(deep) if pixel_range and deep else _as_rgb(turned)
    with _opened(source, name) as file:
        return _decoded(file, None, pixel_range)[0]


def open_deep(content: bytes, all_bands: bool) -> DeepImage | None:
    with _opened(content, None) as file:
        return _deep(file, all_bands)


def open_reduced(content: bytes, shorter_side: int) -> tuple[Image.Image, Size]:
    """The image, which a JPEG gives faster at a fraction of its size, and its full upright size."""
    return open_to_suit(content, lambda *_: shorter_side)


def open_to_suit(
    content: bytes, shorter_side: Callable[[int, int], int], pixel_range: PixelRange | None = None
) -> tuple[Image.Image, Size]:
    """`open_reduced`, with a function from the full size to the side that is needed."""
    with _opened(content, None) as file:
        return _decoded(file, shorter_side, pixel_range)


def encode_pixels(rgb: NDArray[np.uint8]) -> bytes:
    """Encodes pixels as PPM, which loses nothing and costs nothing."""
    return b"P6 %d %d 255\n" % (rgb.shape[1], rgb.shape[0]) + rgb.tobytes()


@contextmanager
def _opened(source: str | os.PathLike[str] | bytes, name: str | None) -> Iterator[IO[bytes]]:
    name = name or ("the image" if isinstance(source, bytes) else os.fspath(source))
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            yield file
    except UnidentifiedImageError as error:
        raise UnreadableImageError(name, "not an image in a known format") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(name, f"over the limit of {MAX_PIXELS:,} pixels") from error
    except UnusableError as error:
        raise UnreadableImageError(name, str(error)) from error
    except Exception as error:  # Each decoder fails in ways of its own.
        cause = getattr(error, "strerror", None) or f"damaged image ({error})"
        raise UnreadableImageError(name, cause) from error


def _deep(file: IO[bytes], all_bands: bool = False) -> DeepImage | None:
    try:
        return decode_deep(file, all_bands)
    except (UnusableError, ImportError):
        raise
    except Exception:  # Pillow reads some that the others cannot, or else says what is wrong.
        return None


def _decoded(
    file: IO[bytes], shorter_side: Callable[[int, int], int] | None, pixel_range: PixelRange | None
) -> tuple[Image.Image, Size]:
    deep = _deep(file, bool(pixel_range.bands)) if pixel_range else None
    if not deep:
        try:
            return _by_pillow(file, shorter_side)
        except (UnusableError, Image.DecompressionBombError):
            raise
        except Exception:
            if bare := _png_without_metadata(file):
                return _by_pillow(bare, shorter_side)
            if not (deep := _deep(file)):
                raise
    image = (pixel_range or PixelRange.of_type(deep)).to_rgb(deep)
    if shorter_side:
        shorter_side(*image.size)  # Its caller may draw a crop in it.
    return image, image.size


def _by_pillow(
    file: IO[bytes], shorter_side: Callable[[int, int], int] | None
) -> tuple[Image.Image, Size]:
    file.seek(4)
    brand = file.read(8)
    file.seek(0)
    if brand[:4] == b"ftyp" and brand[4:] in _HEIC_BRANDS and not _reads_heic():
        raise UnusableError(f"HEIC needs a package: run {install_command('heic')}")
    with Image.open(file) as image:
        check_size(*image.size)
        if image.format == "EPS":
            raise UnidentifiedImageError  # Pillow would run Ghostscript on it.
        # Others may hold their orientation behind their pixels.
        is_jpeg = image.format in ("JPEG", "MPO")
        if not is_jpeg:
            image.load()
        width, height = image.size[:: -1 if _orientation(image) in _QUARTER_TURNS else 1]
        if shorter_side:
            image.draft(None, (shorter_side(width, height),) * 2)
        image.load()
        return _as_rgb(_upright(image)), (width, height)


def _png_without_metadata(file: IO[bytes]) -> IO[bytes] | None:
    """Pillow refuses a whole picture for a text that is long or damaged."""
    file.seek(0)
    if (start := file.read(len(PNG))) != PNG:
        return None
    rest, kept, place = file.read(), [start], 0
    while place < len(rest):
        chunk = rest[place : place + 12 + int.from_bytes(rest[place : place + 4])]
        kept += [] if chunk[4:8] in _PNG_METADATA else [chunk]
        place += len(chunk)
    return io.BytesIO(b"".join(kept))


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Unreadable EXIF says nothing about the pixels.
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _TO_UPRIGHT:
            return int(orientation)
    return 1


def _upright(image: Image.Image) -> Image.Image:
    """Turns an image upright. Pillow's `exif_transpose` fails on EXIF that it cannot rewrite."""
    if (orientation := _orientation(image)) == 1:
        return image
    image = image.transpose(_TO_UPRIGHT[orientation])
    image.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values rather than scaling them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if deep := of_pillow(image):
        values = deep.band(1, None)
        values = values if (values > 1).any() else values * 255
        image = Image.fromarray(np.nan_to_num(values, nan=MISSING_GREY))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
