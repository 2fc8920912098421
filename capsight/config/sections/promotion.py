"""What a model must show to become the champion."""

from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from capsight.config.base import Section, setting
from capsight.config.metrics import Direction


class Gate(Section):
    at_least: float | None = setting(None, "the lowest value that passes")
    at_most: float | None = setting(None, "the highest value that passes")
    tolerance: Annotated[float, Field(ge=0)] | None = setting(
        None, "how much worse than the champion it may be, in its own units"
    )
    better: Direction | None = setting(
        None, "higher or lower, if its task does not say", exclude_if=lambda better: better is None
    )

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if (self.at_least, self.at_most, self.tolerance) == (None, None, None):
            raise ValueError("this gate has no condition. Give at_least, at_most or tolerance")
        return self


class PromotionConfig(Section):
    regression: Annotated[float, Field(ge=0)] | None = setting(
        0.02, "margin to the champion, as a share of its score"
    )
    beat_baseline: bool = setting(True, "a first champion must beat a guess that ignores the image")
    gates: dict[str, Gate] = setting({}, "more limits, as eval/TASK/METRIC: {at_least: 0.5}")

    @field_validator("gates")
    @classmethod
    def _name_evaluation_metrics(cls, gates: dict[str, Gate]) -> dict[str, Gate]:
        for name in gates:
            if not name.startswith("eval/") or name.count("/") != 2:
                raise ValueError(f"{name} is not named as eval/TASK/METRIC. Rename it")
        return gates
