"""What one cell of a table, or one value of a JSON record, says."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from capsight.data.images import has_image_suffix
from capsight.utils.limits import MAX_CAPTION_CHARACTERS

_NUMBERED = re.compile(r"#\d+$")
_STRUCTURED = re.compile(r"""\[\s*["'{].*["'}]\s*\]|\{\s*["'].*\}""", re.DOTALL)
_LONGEST_STRUCTURE = 10 * MAX_CAPTION_CHARACTERS
_BETWEEN_IMAGES = re.compile(r"[\s,;|]+")
_URL = re.compile(r"\w+://")
_FLAGS = dict.fromkeys(("1", "true", "yes"), True)
_FLAGS |= dict.fromkeys(("0", "-1", "false", "no", "", "nan"), False)
_MINUS = "\N{MINUS SIGN}"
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


class MergedCell(str):
    """A workbook's cell that continues the one above it."""


def image_cells(cell: Any) -> list[Any]:
    """A record's images, from one name, a list of names or of objects, or several in one text."""
    if isinstance(value := _parsed(cell), list | tuple):
        return [_named_in(item) for item in value] or [""]
    if isinstance(cell, str) and len(cell) < _LONGEST_STRUCTURE:
        names, start = [], 0
        for separator in _BETWEEN_IMAGES.finditer(cell):
            before = cell[start : separator.start()]
            if has_image_suffix(before) or ("://" in before and _URL.match(cell, separator.end())):
                names.append(before)
                start = separator.end()
        rest = cell[start:].strip()
        # Otherwise it is a text that begins with a name.
        if names and (not rest or has_image_suffix(rest) or _URL.match(rest)):
            return names + [rest] * bool(rest)
    return [cell]


def _named_in(item: Any) -> Any:
    if not isinstance(item, dict) or "bytes" in item or "path" in item:
        return item
    texts = [value for value in item.values() if isinstance(value, str)]
    return next(filter(has_image_suffix, texts), None) or item.get("src") or item.get("url") or ""


def image_name(cell: Any) -> str:
    """The file name in one image's cell, without Flickr's row number, as in `a.jpg#0`."""
    name = as_text(cell.get("path") if isinstance(cell, dict) else cell).strip().replace("\\", "/")
    bare = _NUMBERED.sub("", name)
    return bare if has_image_suffix(bare) else name


def first_image_name(cell: Any) -> str:
    return image_name(image_cells(cell)[0])


def image_content(cell: Any) -> bytes | None:
    cell = cell[0] if isinstance(cell, list) and cell else cell
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else None


def names_an_image(cell: Any) -> bool:
    if isinstance(cell := image_cells(cell)[0], dict):
        return "bytes" in cell or "path" in cell
    return isinstance(cell, bytes) or has_image_suffix(image_name(cell))


def is_blank(cell: Any) -> bool:
    return not cell if isinstance(cell, list | dict | bytes) else not as_text(cell).strip()


def as_flag(cell: Any) -> bool | None:
    """The cell as true or false. None unless it is a yes, a no or a blank."""
    if isinstance(cell, list | dict | bytes):
        return None
    text = unicodedata.normalize("NFKC", as_text(cell)[:20]).strip().lower()
    with suppress(ValueError):
        text = f"{float(text.replace(_MINUS, '-').replace(',', '.')):g}"
    return _FLAGS.get(text)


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


def as_labels(cell: Any, separators: str = "|;") -> list[Label]:
    """Raises ValueError for a box that cannot be read."""
    if isinstance(value := _parsed(cell), Label):
        return [value]
    if isinstance(value, list | tuple):
        return [label for item in value for label in as_labels(item)]
    if isinstance(value, dict):
        key = next((k for k in value if re.fullmatch(r"choices|\w*labels?|name", str(k))), None)
        return [label._replace(**_geometry(value)) for label in as_labels(value.get(key))]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    names = (
        re.sub(r"^(\d+)\.0$", r"\1", " ".join(name.split()))
        for name in re.split(f"[{separators}]", as_text(value))
    )
    return [Label(unicodedata.normalize("NFC", name)) for name in names if name]


def _geometry(region: dict[str, Any]) -> dict[str, Any]:
    """A label's other fields. Label Studio measures in per cent, LabelMe and CreateML in pixels."""
    if region.get("rotation"):
        raise ValueError("a box is rotated")
    sides = ("x", "y", "width", "height")
    try:
        if "coordinates" in region:  # Its x and y are the centre's.
            x, y, width, height = (float(region["coordinates"][key]) for key in sides)
            return {"box": [x - width / 2, y - height / 2, width, height]}
        if "points" in region:
            points, shape = (
                [(float(x), float(y)) for x, y in region["points"]],
                region.get("shape_type"),
            )
            if shape == "circle":
                (x, y), radius = points[0], math.dist(*points)
                points = [(x - radius, y - radius), (x + radius, y + radius)]
            box = enclosing_box(points)
            if "label" in region:
                polygon = [number for point in points for number in point]
                is_polygon = shape in ("polygon", None) and len(points) > 2
                return {"box": box, "polygon": polygon if is_polygon else None}
        elif set(sides) <= set(region):
            box = [float(region[key]) for key in sides]
        else:
            return {}
        return {"box": [number / 100 for number in box], "is_relative": True}
    except (TypeError, ValueError, KeyError, IndexError) as error:
        raise ValueError("a box is not four numbers") from error


def enclosing_box(points: Sequence[tuple[float, float]]) -> list[float]:
    across, down = zip(*points, strict=True)
    if not all(map(math.isfinite, (*across, *down))):
        raise ValueError("a point is not finite")
    return [min(across), min(down), max(across) - min(across), max(down) - min(down)]
