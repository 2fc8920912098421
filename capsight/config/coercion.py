"""Values as people type them, where only one thing can be meant."""

from collections.abc import Iterable
from typing import Any

from pydantic_core import ErrorDetails

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def respell(document: Any, problems: Iterable[ErrorDetails]) -> bool:
    """Correct `5e5` steps, `"0.1"`, `yes` and `None` in place. Gives whether any was."""
    changed = False
    for problem in problems:
        holder, key = _holder(document, problem["loc"])
        if holder is not None and holder[key] == problem["input"]:
            for meant in _meanings(holder[key], problem["type"]):
                holder[key], changed = meant, True
    return changed


def _holder(document: Any, location: Iterable[int | str]) -> tuple[Any, Any]:
    holder, key = None, None
    for part in location:
        is_key = isinstance(document, dict) and part in document
        if is_key or (isinstance(document, list) and part in range(len(document))):
            holder, key, document = document, part, document[part]
    return holder, key


def _meanings(value: Any, fault: str) -> list[Any]:
    word = value.strip().lower() if isinstance(value, str) else None
    if fault == "bool_type" and word in _TRUTHS:
        return [_TRUTHS[word]]
    if fault not in ("int_type", "float_type", "model_type") or isinstance(value, bool):
        return []
    if word == "none":
        return [None]
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return []
    if fault == "int_type":
        return [int(number)] if number.is_integer() else []
    return [number] if fault == "float_type" else []
