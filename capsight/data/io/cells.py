"""What one cell of a table, or one value of a JSON record, says."""

import ast
import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from capsight.data.images import has_image_suffix
from capsight.utils.limits import MAX_CAPTION_CHARACTERS

_NUMBERED = re.compile(r"#\d+$")
_STRUCTURED = re.compile(r"""\[\s*["'{].*["'}]\s*\]|\{\s*["'].*\}""", re.DOTALL)
_LONGEST_STRUCTURE = 10 * MAX_CAPTION_CHARACTERS
_TEXT_KEYS = ("raw", "caption", "text")
_ANSWERERS = ("gpt", "assistant", "model")
_PARSERS: tuple[Callable[[str], Any], ...] = (json.loads, ast.literal_eval)


class Label(NamedTuple):
    """A label by name, as a reader finds it before it knows all the classes."""

    name: str
    box: list[float] | None = None
    is_relative: bool = False
    polygon: list[float] | None = None


def as_text(cell: Any) -> str:
    """A missing value is empty, but the text "NA" is text."""
    if cell is None or cell != cell or isinstance(cell, dict | list):
        return ""
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def _alone(cell: Any) -> Any:
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def image_name(cell: Any) -> str:
    """Flickr's tables number an image's rows: `a.jpg#0`."""
    cell = _alone(cell)
    name = as_text(cell.get("path") if isinstance(cell, dict) else cell).strip().replace("\\", "/")
    bare = _NUMBERED.sub("", name)
    return bare if has_image_suffix(bare) else name


def image_content(cell: Any) -> bytes | None:
    cell = _alone(cell)
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else None


def names_an_image(cell: Any) -> bool:
    if isinstance(cell := _alone(cell), dict):
        return "bytes" in cell or "path" in cell
    return isinstance(cell, bytes) or has_image_suffix(image_name(cell))


def _parsed(cell: Any) -> Any:
    """Label Studio writes JSON into a CSV cell, and pandas a list as Python spells it."""
    if isinstance(cell, str) and len(cell) < _LONGEST_STRUCTURE and _STRUCTURED.fullmatch(cell):
        for parse in _PARSERS:
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return parse(cell)
    return cell


def as_captions(cell: Any) -> list[str]:
    value = _parsed(cell)
    if isinstance(value, list | tuple):
        if any(map(_speaker, value)):
            return _first_answer(value)
        texts = [text for item in value for text in as_captions(item)]
    elif isinstance(value, dict):
        texts = as_captions(next((value[key] for key in _TEXT_KEYS if key in value), ""))
    else:
        return [as_text(cell)]
    return texts if any(texts) or value is cell else [cell]


def _speaker(turn: Any) -> str:
    if not (isinstance(turn, dict) and ("value" in turn or "content" in turn)):
        return ""
    return as_text(turn.get("from") or turn.get("role")).lower()


def _first_answer(turns: Any) -> list[str]:
    """Later answers, such as "Yes", make sense only with their questions."""
    answer: dict[str, Any] = next((turn for turn in turns if _speaker(turn) in _ANSWERERS), {})
    said = answer.get("value") or answer.get("content")
    return [
        " ".join(filter(None, as_captions(said) if isinstance(said, list) else [as_text(said)]))
    ]


def as_labels(cell: Any) -> list[Label]:
    """Raises ValueError for a box that cannot be read."""
    if isinstance(value := _parsed(cell), Label):
        return [value]
    if isinstance(value, list | tuple):
        return [label for item in value for label in as_labels(item)]
    if isinstance(value, dict):
        key = next((k for k in value if re.fullmatch(r"choices|\w*labels?|name", str(k))), None)
        box = _label_studio_box(value)
        return [
            label._replace(box=box, is_relative=bool(box)) for label in as_labels(value.get(key))
        ]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    names = (
        re.sub(r"^(\d+)\.0$", r"\1", " ".join(name.split()))
        for name in re.split("[|;]", as_text(value))
    )
    return [Label(unicodedata.normalize("NFC", name)) for name in names if name]


def _label_studio_box(region: dict[str, Any]) -> list[float] | None:
    """Label Studio measures in per cent of the image."""
    if region.get("rotation"):
        raise ValueError("a box is rotated")
    try:
        if "points" in region:
            across, down = zip(*region["points"], strict=True)
            box = [min(across), min(down), max(across) - min(across), max(down) - min(down)]
        elif {"x", "y", "width", "height"} <= set(region):
            box = [region[key] for key in ("x", "y", "width", "height")]
        else:
            return None
        return [float(number) / 100 for number in box]
    except (TypeError, ValueError) as error:
        raise ValueError("a box is not four numbers") from error
