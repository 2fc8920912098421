"""Decodes the images that 8-bit RGB cannot hold: more bits, floats, or more bands."""

import io
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from capsight.utils.limits import MAX_DECODED_BYTES, MAX_PIXELS, MAX_SIDE

PNG = b"\x89PNG\r\n\x1a\n"
_TIFFS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PORTABLE_MAPS = (b"P2", b"P5", b"Pf")
_ORIENTATION, _GDAL_NO_DATA = 274, 42113
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_MOST_UNNAMED_BANDS = 16
# What GIS and instrument software write for a missing pixel, often without saying so.
_USUAL_NO_DATA, _ABSURD = (-9999, -99999, -32767, -32768, -(2**31)), 1e30


class UnusableError(ValueError):
    """The image is sound, but cannot be used."""


class DeepImage(NamedTuple):
    values: NDArray[Any]
    """(height, width, bands), upright."""
    is_colour: bool = False
    """Whether the image's bands are red, green and blue, on one scale."""
    no_data: float | None = None
    opaque: NDArray[np.bool_] | None = None

    def band(self, number: int, no_data: float | None) -> NDArray[Any]:
        """One band, from 1, with NaN for missing pixels. A grey image has it for any number."""
        count = self.values.shape[2]
        if number > count > 1:
            raise UnusableError(f"it has {count} bands, but band {number} is needed")
        plane = self.values[..., min(number, count) - 1]
        with np.errstate(over="ignore", invalid="ignore"):
            # Radar's complex values count by their size.
            plane = np.abs(plane) if np.iscomplexobj(plane) else plane
            values = plane.astype(np.result_type(plane.dtype, np.float32))
            missing = ~(np.abs(values) < _ABSURD)
            for marker in (*_USUAL_NO_DATA, self.no_data, no_data):
                missing |= values == values.dtype.type(np.nan if marker is None else marker)
        values[missing if self.opaque is None else missing | ~self.opaque] = np.nan
        return values

    def shrunk(self, size: tuple[int, int], no_data: float | None) -> bytes:
        """The smaller image as a TIFF of floats, so that its mapping can still be chosen."""
        import tifffile

        bands = (self.band(n + 1, no_data).astype(np.float32) for n in range(self.values.shape[2]))
        small = np.array(
            [Image.fromarray(band).resize(size, Image.Resampling.BOX) for band in bands]
        )
        encoded = io.BytesIO()
        tifffile.imwrite(
            encoded, small, photometric="minisblack", compression="zlib", metadata={"axes": "CYX"}
        )
        return encoded.getvalue()


def of_pillow(image: Image.Image) -> DeepImage | None:
    return DeepImage(np.asarray(image)[..., None]) if image.mode[0] in "IF" else None


def decode_deep(file: IO[bytes], all_bands: bool = False) -> DeepImage | None:
    """The deep image, or None for an ordinary image.

    Pillow would keep only the top 8 bits of 16-bit colour.

    With `all_bands`, a TIFF's alpha is a band: aerial images often mark their infrared so.
    """
    file.seek(0)
    start = file.read(26)
    file.seek(0)
    if start.startswith(_TIFFS):
        return _of_tiff(file, all_bands)
    if start.startswith(PNG) and start[24:25] == b"\x10":
        check_size(int.from_bytes(start[16:20]), int.from_bytes(start[20:24]))
        return _of_png(file)
    if start.startswith(_PORTABLE_MAPS):
        with Image.open(file) as image:
            check_size(*image.size)
            return of_pillow(image)
    return None


def check_size(width: int, height: int, decoded_bytes: int = 0) -> None:
    if width * height > MAX_PIXELS:
        raise UnusableError(f"over the limit of {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_SIDE:
        raise UnusableError(f"over the limit of {MAX_SIDE:,} pixels for a side")
    if decoded_bytes > MAX_DECODED_BYTES:
        raise UnusableError(f"over the limit of {MAX_DECODED_BYTES // 2**20:,} MiB when decoded")


def _of_png(file: IO[bytes]) -> DeepImage:
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(file.read()))
    if values.shape[2] in (2, 4):
        return DeepImage(values[..., :-1], values.shape[2] == 4, opaque=values[..., -1] > 0)
    return DeepImage(values, values.shape[2] == 3)


def _of_tiff(file: IO[bytes], all_bands: bool) -> DeepImage | None:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        series = tiff.series[0]
        page, axes = series.keyframe, _axes(series.axes, series.shape)
        sizes = dict(zip(axes, series.shape, strict=True))
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in (1, 2) and "S" in axes
        band_axis = next((axis for axis in "CS" if axis in axes), "")
        bands = sizes.get(band_axis, 1) - (has_alpha and band_axis == "S" and not all_bands)
        is_colour = page.photometric == _RGB and band_axis == "S" and bands == 3
        is_ordinary = series.dtype in (np.uint8, np.bool_) and (is_colour or bands == 1)
        if is_ordinary or page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
            return None
        check_size(sizes["X"], sizes["Y"], series.nbytes)
        # Of a stack or a film, the first picture.
        kept = [axis for axis in axes if axis in ("Y", "X", band_axis)]
        first = series.asarray()[tuple(slice(None) if axis in kept else 0 for axis in axes)]
        values = np.atleast_3d(first.transpose([kept.index(axis) for axis in f"YX{band_axis}"]))
        values = _upright(values, page.tags.valueof(_ORIENTATION))
        if page.photometric == _WHITE_IS_ZERO and values.dtype.kind == "u":
            values = ~values
        no_data = page.nodata if _GDAL_NO_DATA in page.tags else None
    opaque = values[..., -1] > 0 if values.shape[2] > bands else None
    return DeepImage(values[..., :bands], is_colour, no_data, opaque)


def _axes(axes: str, shape: tuple[int, ...]) -> str:
    """A bare array, as NumPy's users save one, does not say which of its axes is the bands."""
    if axes != "QYX":
        return axes
    if shape[2] <= _MOST_UNNAMED_BANDS and shape[2] < shape[0]:
        return "YXC"
    return "CYX" if shape[0] <= _MOST_UNNAMED_BANDS else axes


def _upright(values: NDArray[Any], orientation: object) -> NDArray[Any]:
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    down, across = (-1 if orientation in turned else 1 for turned in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return values[::down, ::across]
