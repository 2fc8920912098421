"""How the values of deep images become the model's 8 bits: one mapping for a whole dataset."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from capsight.config.base import Count, Section
from capsight.config.sections.data import PixelsConfig, per_channel
from capsight.data.deep_images import DeepImage
from capsight.errors import CapsightError

MISSING_GREY = 128
_CLIPPED_PERCENT, _OUTLYING_PERCENT = 0.1, 5
_PIXELS_MEASURED = 2**18

Triple = tuple[float, float, float]


class PixelRange(Section):
    """The values that become black and white, by channel. Prepared data and models store it."""

    low: Triple
    high: Triple
    bands: tuple[Count, Count, Count] | None = None
    no_data: float | None = None

    def __str__(self) -> str:
        spans = [f"{low:.6g} to {high:.6g}" for low, high in zip(self.low, self.high, strict=True)]
        bands = f"bands {', '.join(map(str, self.bands))}: " if self.bands else ""
        return f"{bands}{', '.join(spans[:1] if len(set(spans)) == 1 else spans)} as black to white"

    def to_rgb(self, image: DeepImage) -> Image.Image:
        rgb = np.empty((*image.values.shape[:2], 3), np.uint8)
        steps = list(zip(_bands(image, self.bands), self.low, self.high, strict=True))
        for channel, (band, low, high) in enumerate(steps):
            if channel and steps[channel] == steps[channel - 1]:
                rgb[..., channel] = rgb[..., channel - 1]
                continue
            values = image.band(band, self.no_data).clip(low, high)
            values = np.rint((values - low) * (255 / (high - low)))
            rgb[..., channel] = np.nan_to_num(values, nan=MISSING_GREY).clip(0, 255)
        return Image.fromarray(rgb)

    @classmethod
    def of_type(cls, image: DeepImage) -> "PixelRange":
        """The whole range of a number type, for a model that has no range."""
        if image.values.dtype.kind == "f":
            high = 255 if (image.band(1, None) > 1).any() else 1
        else:
            high = 255 if image.values.dtype.itemsize == 1 else 65535
        return cls(low=per_channel(0.0), high=per_channel(float(high)))


def _bands(image: DeepImage, given: Sequence[int] | None) -> tuple[int, ...]:
    return tuple(given or (min(number, image.values.shape[2]) for number in (1, 2, 3)))


def _given_bands(config: PixelsConfig) -> tuple[int, ...] | None:
    return config.bands and (config.bands * 3)[:3]


class Spread(NamedTuple):
    """The range of nearly all of one image's values, by channel. NaN if it has none."""

    low: Sequence[float]
    high: Sequence[float]
    is_colour: bool

    @classmethod
    def of(cls, image: DeepImage, config: PixelsConfig) -> "Spread":
        step = math.ceil(math.sqrt(math.prod(image.values.shape[:2]) / _PIXELS_MEASURED))
        opaque = None if image.opaque is None else image.opaque[::step, ::step]
        some = image._replace(values=image.values[::step, ::step], opaque=opaque)
        bands = _bands(image, _given_bands(config))
        ends = {
            band: _ends(some.band(band, config.no_data), image.values.dtype) for band in set(bands)
        }
        low, high = zip(*(ends[band] for band in bands), strict=True)
        return cls(low, high, image.is_colour)

    def levels(self, mapping: PixelRange) -> float:
        """How many of the 255 steps from black to white it spans."""
        low, high = np.clip([self.low, self.high], mapping.low, mapping.high)
        return float(
            np.nan_to_num(255 * (high - low) / np.subtract(mapping.high, mapping.low)).max()
        )


def _ends(band: NDArray[Any], stored_as: np.dtype[np.generic]) -> tuple[float, float]:
    if stored_as == np.uint8:
        return 0.0, 255.0
    values = band[~np.isnan(band)]
    if not values.size:
        return math.nan, math.nan
    # Borders are often filled with 0 or 65535, far from all real values.
    inner = values[(values != 0) & (values != 65535)]
    if inner.size and (span := np.ptp(inner)):
        values = values[(values >= inner.min() - span) & (values <= inner.max() + span)]
    low, high = np.percentile(values, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT], method="nearest")
    return (float(low), float(high)) if low < high else (float(values.min()), float(values.max()))


def choose_range(spreads: Sequence[Spread], config: PixelsConfig) -> PixelRange:
    """Chooses a range that covers every image but the outliers."""
    lows, highs = (np.array([spread[end] for spread in spreads], float) for end in (0, 1))
    if all(spread.is_colour for spread in spreads):  # Stretched apart, its colours would change.
        lows, highs = np.fmin.reduce(lows, 1)[:, None], np.fmax.reduce(highs, 1)[:, None]
    found = [_spanning(*ends) for ends in zip(lows.T, highs.T, strict=True)] * 3
    low, high = zip(*found[:3], strict=True)
    low = low if config.low is None else per_channel(config.low)
    high = high if config.high is None else per_channel(config.high)
    if any(start >= end for start, end in zip(low, high, strict=True)):
        raise CapsightError(
            f"data.pixels makes {low[0]:g} black and {high[0]:g} white. Set both low and high."
        )
    given = {"bands": _given_bands(config), "no_data": config.no_data}
    return PixelRange.model_validate({"low": low, "high": high, **given})


def _spanning(lows: NDArray[np.float64], highs: NDArray[np.float64]) -> tuple[float, float]:
    lows, highs = lows[~np.isnan(lows)], highs[~np.isnan(highs)]
    if not lows.size:
        return 0.0, 1.0
    low = np.percentile(lows, _OUTLYING_PERCENT, method="nearest")
    high = np.percentile(highs, 100 - _OUTLYING_PERCENT, method="nearest")
    reach = 2 * (high - low) or math.inf
    low, high = lows[lows >= low - reach].min(), highs[highs <= high + reach].max()
    return float(low), float(high if high > low else low + max(1, abs(low)))
