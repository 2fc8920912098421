"""Sweep files, and the trials that they stand for."""

import json
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from capsight.config.base import Count, Name, Section, Seed, Text
from capsight.config.documents import flatten, read_document
from capsight.config.metrics import Direction
from capsight.config.preset_files import preset_overrides
from capsight.config.validation import validate_as
from capsight.errors import CapsightError, suggestion

_SHIPPED = Path(__file__).parent / "sweeps"


class Range(Section):
    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 for log")
        return self


class PrunerConfig(Section):
    """Optuna's percentile pruner, which at 50 is its median pruner."""

    percentile: float = Field(default=50.0, gt=0, le=100)
    startup_trials: Count = 5
    warmup_steps: int = Field(default=0, ge=0)


class Search(Section):
    trials: Count
    space: dict[str, Range | tuple[Any, ...]] = Field(min_length=1)
    seed: Seed = 0
    pruner: PrunerConfig | None = PrunerConfig()


class Sweep(Section):
    name: Name
    metric: Text | None = None
    better: Direction | None = None
    set: dict[str, Any] = Field(default={})
    presets: tuple[str | tuple[str, ...], ...] = ()
    grid: dict[str, tuple[Any, ...]] = Field(default={})
    variants: dict[Text, dict[str, Any]] = Field(default={})
    seeds: tuple[Seed, ...] = ()
    search: Search | None = None

    @model_validator(mode="after")
    def _has_trials(self) -> Self:
        if self.search and (self.presets or self.variants or self.grid or not self.metric):
            raise ValueError("a search needs a metric, and takes no presets, variants or grid")
        if not (self.search or self.presets or self.variants or self.grid or self.seeds):
            raise ValueError(
                "this sweep has no trials. Give a grid, presets, variants, seeds or a search"
            )
        if not all(self.grid.values()):
            raise ValueError("a list in the grid is empty. Fill or remove it")
        return self


class Trial(NamedTuple):
    setting: str
    """What its seeds have in common."""
    name: str
    layers: list[dict[str, Any]]
    """Overrides, from the lowest rank."""


def shipped_sweeps() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def load_sweep(name: str, folder: Path) -> Sweep:
    """A file, from that folder, or one that ships with capsight."""
    path = folder / name
    if not path.is_file():
        if name not in shipped_sweeps():
            raise CapsightError(
                f"There is no sweep file {name}. {suggestion(name, shipped_sweeps())}"
            )
        path = _SHIPPED / f"{name}.yaml"
    document = read_document(path, keep_comments=True)
    words = "-".join(re.findall(r"[A-Za-z0-9_-]+", path.stem))
    document.setdefault("name", words if words[:1].isalpha() else f"sweep-{words}".rstrip("-"))
    if isinstance(document.get("grid"), dict):
        document["grid"] = flatten(document["grid"])
    return validate_as(Sweep, document, path)


def listed_trials(sweep: Sweep) -> Iterator[Trial]:
    axes = (sweep.presets or [()], list(sweep.variants) or [""], *sweep.grid.values())
    for presets, variant, *values in product(*axes):
        names = [presets] if isinstance(presets, str) else list(presets)
        yield from seeded(sweep, names, dict(zip(sweep.grid, values, strict=True)), str(variant))


def seeded(
    sweep: Sweep, presets: list[str], point: dict[str, Any], variant: str = ""
) -> list[Trial]:
    """One setting's trials. From the lowest rank: the presets, `set`, the variant, the point."""
    layers = [*map(preset_overrides, presets), sweep.set, sweep.variants.get(variant, {}), point]
    parts = [
        *presets,
        *filter(None, [variant]),
        *(f"{key}={_shown(value)}" for key, value in point.items()),
    ]
    setting = " ".join(parts) or "as it is"
    if not sweep.seeds:
        return [Trial(setting, setting, [*layers, on_validation(sweep)])]
    return [
        Trial(setting, f"{setting} seed={n}", [*layers, {"train.seed": n}, on_validation(sweep)])
        for n in sweep.seeds
    ]


def on_validation(sweep: Sweep) -> dict[str, Any]:
    """A trial's last layer. The test split judges the chosen trial, so it must not choose it."""
    kind, _, rest = (sweep.metric or "").partition("/")
    return {f"evaluate.{rest.partition('/')[0]}.split": "val"} if kind == "eval" else {}


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value)
