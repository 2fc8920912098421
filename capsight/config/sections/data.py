"""Where a dataset lies, and how to read it."""

import re
from typing import Annotated, Any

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


class SourceConfig(Section):
    files: Text | None = Field(default=None, description="only these in it: part-{000..099}.tar")
    images: Place | None = Field(default=None, description="their folder, if it lies elsewhere")
    format: str = Field(default="auto", description="`capsight inspect` says what auto finds")
    encoding: Text | None = Field(default=None, description="null: detected")
    image_column: Text | None = Field(default=None, description="null: by the usual names")
    caption_column: Text | None = None
    split_column: Text | None = None
    classes: Count | None = Field(default=None, description="SequenceFiles: drop labels above it")
    validation_share: float = Field(
        default=0.1, gt=0, lt=1, description="if the data gives no split"
    )
    max_skipped_share: Share = Field(default=0.05, description="fail if more images are unusable")
    shrink_to: Annotated[int, Field(ge=16)] | None = Field(
        default=None, description="store images with at most this shorter side"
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
