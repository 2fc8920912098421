"""Where a dataset lies, and how to read it."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from capsight.config.base import Count, PluginSettings, Section, Share, Text, with_plugin_settings
from capsight.plugins import READERS


def is_url(place: str) -> bool:
    return re.match(r"([A-Za-z]\w+::)*[A-Za-z][\w+.-]+://", place) is not None


def _without_password(place: str) -> str:
    if is_url(place) and re.search(r"://[^/@]*:[^/@]*@", place):
        raise ValueError(
            "a password here would reach git and MLflow. Put it in fsspec's own configuration"
        )
    return place


Place = Annotated[Text, AfterValidator(_without_password)]


PerChannel = float | tuple[float, float, float]


class PixelsConfig(Section):
    low: PerChannel | None = Field(default=None, description="becomes black; null: from the data")
    high: PerChannel | None = Field(default=None, description="becomes white; one number, or three")
    bands: tuple[Count] | tuple[Count, Count, Count] | None = Field(
        default=None, description="for red, green and blue, from 1; null: the first"
    )
    no_data: float | None = Field(default=None, description="a value that marks missing pixels")

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.low is not None and self.high is not None:
            pairs = zip(per_channel(self.low), per_channel(self.high), strict=True)
            if any(low >= high for low, high in pairs):
                raise ValueError("low must be below high. Swap or change them")
        return self


def per_channel(value: PerChannel) -> tuple[float, float, float]:
    return value if isinstance(value, tuple) else (value, value, value)


class SourceConfig(Section):
    files: Text | None = Field(default=None, description="only these in it: part-{000..099}.tar")
    images: Place | None = Field(default=None, description="their folder, if it lies elsewhere")
    format: str = Field(default="auto", description="`capsight inspect` says what auto finds")
    encoding: Text | None = Field(default=None, description="null: detected")
    image_column: Text | None = Field(default=None, description="null: by the usual names")
    caption_column: Text | None = None
    split_column: Text | None = None
    label_column: Text | None = None
    sheet: Text | None = Field(default=None, description="of a workbook, if several would do")
    classes: Count | None = Field(default=None, description="SequenceFiles: drop labels above it")
    validation_share: float = Field(
        default=0.1, gt=0, lt=1, description="if the data gives no split"
    )
    max_skipped_share: Share = Field(default=0.05, description="fail if more images are unusable")
    skip_unreachable: bool = Field(
        default=False, description="count images on hosts that stay down as unusable"
    )
    shrink_to: Annotated[int, Field(ge=16)] | None = Field(
        default=None, description="store images with at most this shorter side"
    )
    pixels: PixelsConfig = Field(
        default=PixelsConfig(), description="for more than 8 bits, floats and extra bands"
    )
    settings: PluginSettings = Field(default={})

    @model_validator(mode="before")
    @classmethod
    def _with_settings(cls, given: Any) -> Any:
        name = given.get("format", "auto") if isinstance(given, dict) else None
        # No built-in reader has settings.
        return with_plugin_settings(given, READERS, "csv" if name == "auto" else name)

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError) as error:
            raise ValueError(f"there is no encoding {name}. Give one such as cp1251") from error
        return name


class _Path(Section):
    path: Place = Field(default="data/coco", description="a folder, a file or a URL")


class DataConfig(SourceConfig, _Path):
    labels: bool = Field(default=False, description="also read COCO's instances*.json")


class ImagesOnly(SourceConfig):
    """For reading a dataset's images, whether or not it has captions or labels."""
