"""Where a dataset lies, and how to read it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from capsight.config.base import (
    Count,
    PluginSettings,
    Section,
    Share,
    Text,
    optional_setting,
    setting,
    with_plugin_settings,
)
from capsight.plugins import READERS

SIMILARITY_MODEL = "facebook/dinov2-small"
SIMILARITY_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
CORRECTIONS = "corrections.csv"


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
    low: PerChannel | None = setting(None, "the value that becomes black; null: from the data")
    high: PerChannel | None = setting(None, "the value that becomes white; one number, or three")
    bands: tuple[Count] | tuple[Count, Count, Count] | None = setting(
        None, "bands for red, green and blue, from 1; null: the first"
    )
    no_data: float | None = setting(None, "a value that marks missing pixels")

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
    files: Text | None = setting(None, "read only these files in it, such as part-{000..099}.tar")
    images: Place | None = setting(None, "the images' folder, if it is not beside the captions")
    format: str = setting("auto", "auto, or a format's name; see `capsight inspect`")
    encoding: Text | None = setting(None, "text encoding, such as cp1251; null: detect it")
    image_column: Text | None = setting(None, "a table's column of images; null: detect it")
    caption_column: Text | None = setting(None, "its column of captions")
    split_column: Text | None = setting(None, "its column of train, val and test")
    label_column: Text | None = setting(None, "its column of labels, or several with commas")
    id_column: Text | None = setting(None, "its column of ids")
    group_column: Text | None = setting(None, "its column whose equal values stay in one split")
    sheet: Text | None = setting(None, "the workbook's sheet to read")
    classes: Count | None = setting(None, "SequenceFiles only: drop labels above this")
    validation_share: float = setting(
        0.1, "share of the training images for each split that the data lacks", gt=0, lt=1
    )
    test_split: bool = setting(True, "false: captions get no test split, and validation judges")
    keep_copies: bool = setting(
        False, "train on copies of held-out images too, to test overfitting"
    )
    find_similar: bool | Literal["auto"] = setting(
        "auto", "keep similar shots in one split, by DINOv2; auto: if the model is a download"
    )
    max_skipped_share: Share = setting(0.05, "fail if a larger share of the images is unusable")
    code_captions: bool = setting(
        False, "accept captions that look like ids, numbers or file names"
    )
    skip_unreachable: bool = setting(False, "skip images whose server stays down")
    shrink_to: Annotated[int, Field(ge=16)] | None = setting(
        None, "store images with at most this shorter side; faster to load"
    )
    pixels: PixelsConfig = setting(
        PixelsConfig(), "for images with more than 8 bits, floats or extra bands"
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
    path: Place = setting("data/coco", "a folder, a file or a URL")


class DataConfig(SourceConfig, _Path):
    labels: bool = setting(False, "also read COCO's instances*.json")
    corrections: Text = setting(
        CORRECTIONS, "a table of rows to drop, reword or regroup, if it exists"
    )
    query_columns: Literal["auto"] | tuple[Text, ...] = optional_setting(
        (), "columns whose values are short queries; auto: the descriptive ones"
    )


class ImagesOnly(SourceConfig):
    """Settings for reading a dataset's images, whether or not it has captions or labels."""
