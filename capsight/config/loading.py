"""Layers settings (defaults, presets, params.yaml, overrides) and explains what is wrong."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from capsight.config.coercion import respell
from capsight.config.documents import apply_overrides, flatten, read_document
from capsight.config.original import from_original_file, is_original
from capsight.config.schema import Config
from capsight.config.sections.tasks import KINDS
from capsight.errors import CapsightError, suggestion

Shape = TypeVar("Shape", bound=BaseModel)
_PRESETS = Path(__file__).parent / "presets"


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def preset_overrides(name: str) -> dict[str, Any]:
    """A preset's differences as dotted keys, after those of the preset that it `extends`."""
    if name not in preset_names():
        raise CapsightError(f"There is no preset {name}. {suggestion(name, preset_names())}")
    document = read_document(_PRESETS / f"{name}.yaml")
    base = document.pop("extends", None)
    return (preset_overrides(base) if base else {}) | flatten(document)


def config_from_presets(presets: Iterable[str], *overrides: Mapping[str, Any]) -> Config:
    document = Config().model_dump(mode="json")
    for layer in (*map(preset_overrides, presets), *overrides):
        apply_overrides(document, layer)
    return validate(document, "--set")


def file_overrides(path: Path) -> dict[str, Any]:
    """What a params.yaml, or an original VirTex config, sets: checked, and as dotted keys."""
    document = read_document(path, keep_comments=True)
    if not is_original(document):
        validate(document, path)
        return flatten(read_document(path))
    overrides = from_original_file(path)
    nested: dict[str, Any] = Config().model_dump(mode="json")
    apply_overrides(nested, overrides)
    validate(nested, path)
    return overrides


def load_config(path: Path, overrides: Mapping[str, Any] | None = None) -> Config:
    document = read_document(path, keep_comments=True)
    if is_original(document):
        raise CapsightError(
            f"{path}: this is an original VirTex config, whose keys DVC's stages do not know. "
            "Make a workspace from it with `capsight init DIR --config FILE`."
        )
    config = validate(document, path)
    if not overrides:
        return config
    document = config.model_dump(mode="json")
    apply_overrides(document, overrides)
    return validate(document, "Override")


def validate(document: Mapping[str, Any], source: str | Path) -> Config:
    return validate_as(Config, document, source)


def validate_as(shape: type[Shape], document: Mapping[str, Any], source: str | Path) -> Shape:
    # Through JSON, where strict mode takes lists as tuples and still refuses true for 1.
    try:
        text = json.dumps(document, default=str)
    except TypeError as error:
        raise CapsightError(
            f"{source}: a key is a date or a list. Put quotes around it."
        ) from error
    return _validate(shape, text, document, source)


def _validate(
    shape: type[Shape], text: str, document: Mapping[str, Any], source: str | Path
) -> Shape:
    try:
        return shape.model_validate_json(text)
    except ValidationError as error:
        if respell(plain := json.loads(text), error.errors()):
            return _validate(shape, json.dumps(plain), document, source)
        problems = [_explain(shape, problem, document, source) for problem in error.errors()]
        raise CapsightError("\n".join(dict.fromkeys(problems))) from error


def _explain(
    shape: type[BaseModel], problem: ErrorDetails, document: Mapping[str, Any], source: str | Path
) -> str:
    keys, line = _locate(problem["loc"], document)
    place = f"{source}, line {line}" if line else str(source)
    dotted = ".".join(keys)
    if problem["type"] == "extra_forbidden":
        hint = suggestion(keys[-1], _keys_of_section(shape, problem["loc"][:-1]))
        return f"{place}: unknown parameter {dotted}. {hint}"
    if problem["type"] == "missing":
        return f"{place}: {dotted}.{problem['loc'][-1]} is required. Add it."
    if problem["type"] == "string_type" and isinstance(problem["input"], int | float):
        return f"{place}: {dotted} is read as the number {problem['input']}. Put quotes around it."
    if problem["type"] == "value_error":
        return ": ".join(filter(None, [place, dotted, f"{problem['ctx']['error']}."]))
    if problem["type"] == "union_tag_not_found":
        return f"{place}: {dotted} needs a kind. Choose from: {', '.join(KINDS)}."
    if problem["type"] == "union_tag_invalid":
        kind = str(problem["ctx"]["tag"])
        return f"{place}: {dotted}.kind cannot be {kind}. {suggestion(kind, KINDS)}"
    wanted = problem["msg"].replace("Input should", "It should")
    wanted = wanted.replace("an object", "a section of `key: value` lines")
    given = json.dumps(problem["input"], default=str, ensure_ascii=False)
    return f"{place}: {dotted} cannot be {given}. {wanted}."


def _locate(location: Iterable[int | str], document: Any) -> tuple[list[str], int | None]:
    """The parts of pydantic's location that are keys in the document, and the last one's line."""
    keys, line = [], None
    for part in location:
        if not isinstance(document, Mapping):
            break
        for key in document:
            if str(key) == part:
                keys.append(str(key))
                position = getattr(getattr(document, "lc", None), "data", None) or {}
                line = position[key][0] + 1 if key in position else line
                document = document[key]
                break
    return keys, line


def _keys_of_section(shape: type[BaseModel], location: Iterable[int | str]) -> list[str]:
    sections = [shape]
    for part in location:
        fields = [s.model_fields[str(part)] for s in sections if part in s.model_fields]
        if fields:
            sections = _sections_in(fields[0].annotation)
        else:
            kinds = {
                s: s.model_fields["kind"].default for s in sections if "kind" in s.model_fields
            }
            sections = [s for s, kind in kinds.items() if kind == part] or sections
    return [key for section in sections for key in section.model_fields]


def _sections_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in get_args(annotation) for section in _sections_in(argument)]
