"""Checks a document against its typed shape, and explains each mistake with its line."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from capsight.errors import CapsightError

Shape = TypeVar("Shape", bound=BaseModel)


def validate_as(shape: type[Shape], document: Mapping[str, Any], source: str | Path) -> Shape:
    try:
        # Through JSON, which makes plain values of YAML's own types, and text of paths.
        return shape.model_validate(json.loads(json.dumps(document, default=str)))
    except TypeError as error:
        raise CapsightError(
            f"{source}: a key is a date or a list. Put quotes around it."
        ) from error
    except ValidationError as error:
        problems = [_explain(problem, document, source) for problem in error.errors()]
        raise CapsightError("\n".join(_with_choices_joined(problems))) from error


def _with_choices_joined(problems: Iterable[str]) -> list[str]:
    """pydantic reports a value that may be a number or a word once for each."""
    choices: dict[str, list[str]] = {}
    for problem in dict.fromkeys(problems):
        start, found, wanted = problem.rpartition(" It should be ")
        choices.setdefault(start + found if found else problem, []).append(wanted if found else "")
    return [
        start + ", or ".join([*(choice.removesuffix(".") for choice in wanted[:-1]), wanted[-1]])
        for start, wanted in choices.items()
    ]


def _explain(problem: ErrorDetails, document: Mapping[str, Any], source: str | Path) -> str:
    kind, value = problem["type"], problem["input"]
    unknown = [problem["ctx"]["key"]] if kind == "unknown_key" else []
    keys, line = _locate([*problem["loc"], *unknown], document)
    place, dotted = f"{source}, line {line}" if line else str(source), ".".join(keys)
    if unknown:
        return f"{place}: unknown parameter {dotted}. {problem['msg']}"
    if kind == "no_kind":
        return f"{place}: {dotted} needs a kind. {problem['msg']}"
    if kind == "missing":
        return f"{place}: {'.'.join(map(str, problem['loc']))} is required. Add it."
    if kind == "string_type" and isinstance(value, int | float):
        return f"{place}: {dotted} is read as the number {value}. Put quotes around it."
    if kind == "value_error":
        return ": ".join(filter(None, [place, dotted, f"{problem['ctx']['error']}."]))
    wanted = problem["msg"].replace("Input should", "It should")
    if kind in ("model_type", "dict_type"):
        wanted = "It should be a section of `key: value` lines"
    given = json.dumps(value, default=str, ensure_ascii=False)
    return f"{place}: {dotted} cannot be {given}. {wanted.replace('valid tuple', 'list')}."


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
