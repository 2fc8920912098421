"""What every section of params.yaml is made of."""

import json
import re
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from capsight.errors import CapsightError, suggestion
from capsight.plugins import Registry

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
# Such names become file names, stage names and parts of shell commands.
Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")]
Text = Annotated[str, Field(min_length=1)]
Precision = Literal["auto", "fp32", "tf32", "bf16", "fp16"]


def setting(default: Any, description: str, **limits: Any) -> Any:
    """A field of params.yaml. Its description is its comment there, and its line in the manual."""
    return Field(default=default, description=description, **limits)


def optional_setting(default: Any, description: str) -> Any:
    """A field that is left out of files and digests while it has its default."""
    return setting(default, description, exclude_if=lambda value: value == default)


class Section(BaseModel):
    """Typed, frozen settings. pydantic's coercion reads `"0.1"`, `5e5` steps and `yes`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _has_no_unknown_key(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                hint = suggestion(str(key), cls.model_fields)
                raise PydanticCustomError("unknown_key", "{hint}", {"key": str(key), "hint": hint})
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic alone would take `true` for 1, and refuse `None` and a quoted `5e5`."""
        wanted = types_in(cls.model_fields[str(info.field_name)].annotation)
        if wanted & {str, bool, Any}:
            return value
        if wanted & {int, float} and isinstance(value, list | bool):
            # As text, which is refused with the usual message.
            spelled = [json.dumps(v) if isinstance(v, bool) else v for v in _listed(value)]
            return spelled if isinstance(value, list) else spelled[0]
        if isinstance(value, str) and value.strip().lower() == "none" and type(None) in wanted:
            return None
        is_exponent = isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?e\+?\d+", value, re.I)
        return float(value) if is_exponent and int in wanted else value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def types_in(annotation: Any) -> set[Any]:
    inner = get_args(annotation)[: 1 if get_origin(annotation) is Annotated else None]
    return {leaf for part in inner for leaf in types_in(part)} if inner else {annotation}


PluginSettings = Annotated[
    dict[str, Any],
    Field(description="the plug-in's own settings", exclude_if=lambda settings: not settings),
]
"""A plug-in's settings. They are left out of files while empty."""


def with_plugin_settings(section: Any, registry: Registry, name: Any) -> Any:
    """A section whose `settings` are checked by its plug-in, and completed with the defaults."""
    if not (isinstance(section, dict) and isinstance(name, str)):
        return section
    given = section.get("settings") or {}
    try:
        # A built-in one is imported only if need be, and torch with it.
        shape = registry.load(name).Settings if registry.package_of(name) or given else Section
    except CapsightError as error:
        raise ValueError(str(error).removesuffix(".")) from error
    return section | _holder_of(shape).model_validate({"settings": given}).model_dump(mode="json")


@cache
def _holder_of(shape: type[Section]) -> type[Section]:
    """Wraps the settings, so that a mistake's place includes the key `settings`."""
    return create_model("Settings", __base__=Section, settings=(shape, ...))
