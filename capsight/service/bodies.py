"""The bodies of requests and answers, from which the OpenAPI document is made."""

import base64
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from capsight.config.sections.tasks import DEFAULT_TEMPLATE
from capsight.search.queries import Match, Query
from capsight.utils.limits import (
    MAX_CAPTION_CHARACTERS,
    MAX_REQUEST_ROWS,
    MAX_RESULTS,
    MAX_SERVED_BEAM_SIZE,
    MAX_SERVED_PROMPTS,
)


def _file_bytes(text: Any) -> bytes:
    """Bytes alone: a request never names a file on the server, or a URL to fetch."""
    try:
        plain = re.sub(r"^data:[^,]{0,100};base64,", "", text).replace("\n", "")
        return base64.b64decode(plain.replace("\r", ""), validate=True)
    except (ValueError, TypeError):
        raise ValueError("send the image file's bytes, in base 64") from None


ImageFile = Annotated[bytes, BeforeValidator(_file_bytes), Field(description="base 64")]
Words = Annotated[str, Field(max_length=MAX_CAPTION_CHARACTERS)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class SearchRequest(Body):
    text: Words | None = Field(None, examples=["oat milk"])
    image: ImageFile | None = None
    like: Words | None = Field(None, description="a result's id, or its image")
    where: dict[str, Any] | None = Field(
        None, description='by column: a value, a list of values, or {"min": ..., "max": ...}'
    )
    top: int = Field(10, ge=1, le=MAX_RESULTS)
    offset: int = Field(0, ge=0)
    cutoff: bool = Field(True, description="leave out the images that are unrelated to the text")
    keywords: bool = Field(True, description="put first the rows with the text's words")
    copies: bool = Field(False, description="show every copy of an image")

    @model_validator(mode="after")
    def _within_the_limit(self) -> Self:
        if self.top + self.offset > MAX_RESULTS:
            raise ValueError(f"top plus offset is over the limit of {MAX_RESULTS:,}. Add a filter")
        return self

    def query(self) -> Query:
        return Query(**{name: value for name, value in self if value is not None})


class ModelAnswer(BaseModel):
    model: str = Field(description="the version's address, or the model's folder")
    version: int | None


class SearchAnswer(ModelAnswer):
    results: list[Match]


class PredictionParameters(Body):
    labels: list[Words] = []
    templates: list[Words] = [DEFAULT_TEMPLATE]
    beam_size: int | None = Field(default=None, le=MAX_SERVED_BEAM_SIZE)
    prompt: Words | None = None

    @model_validator(mode="after")
    def _within_the_limit(self) -> Self:
        if len(self.labels) * len(self.templates) > MAX_SERVED_PROMPTS:
            raise ValueError(f"labels times templates is over the limit of {MAX_SERVED_PROMPTS:,}")
        return self


class PredictionBody(Body):
    """Images and texts. MLflow's forms, such as `dataframe_records`, are taken too."""

    images: list[ImageFile] = Field([], max_length=MAX_REQUEST_ROWS)
    texts: list[Words] = Field([], max_length=MAX_REQUEST_ROWS)
    params: PredictionParameters = PredictionParameters()

    @model_validator(mode="before")
    @classmethod
    def _from_mlflows_forms(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        body = dict(given)
        try:
            flat = {key: body.pop(key) for key in PredictionParameters.model_fields if key in body}
            body["params"] = flat | (body.get("params") or {})
            body["params"].pop("output", None)  # The route says that.
            table = body.pop("inputs", None) or body.pop("instances", None)
            table = body.pop("dataframe_records", table)
            if split := body.pop("dataframe_split", None):
                table = [dict(zip(split["columns"], row, strict=True)) for row in split["data"]]
            if isinstance(table, list):
                table = {name: [row[name] for row in table] for name in set().union(*table)}
            columns = (table or {}).items()
            return body | {f"{k}s": v if isinstance(v, list) else [v] for k, v in columns}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError("give every record the same columns: image, text or both") from None


class PredictionAnswer(ModelAnswer):
    predictions: list[dict[str, Any]]


Cell = Annotated[str, Field(min_length=1, max_length=1000)]


class Feedback(Body):
    text: Cell = Field(description="the query")
    id: Words = Field(description="a result's id, or its image")
    right: bool | None = Field(description="whether it answers the query; null takes that back")


class Decision(Body):
    finding: Words = Field(description="a finding's key")
    action: Literal["keep", "drop", "reword", "undo"]
    caption: Cell | None = Field(None, description="the new caption, for reword")
