"""Which of a table's columns hold the image, the captions and the split."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from capsight.config.sections.data import SourceConfig
from capsight.data.images import has_image_suffix
from capsight.errors import CapsightError, suggestion
from capsight.utils.limits import MAX_CAPTION_CHARACTERS

# Without case, spaces or punctuation. An earlier group outranks a later one.
_IMAGE_NAMES = (
    {"filepath", "imagepath", "imgpath", "path"},
    {"image", "img", "filename", "imagename", "imagefile", "imagefilename", "imgname", "file"},
    {"photo", "picture", "jpg", "png", "url", "imageurl"},
    {"imageid", "imgid"},
    {"id", "key", "name"},
)
_CAPTION_NAMES = (
    {"caption", "captions"},
    {"text", "texts", "txt", "sentence", "sentences", "description", "descriptions"},
    {"title", "alt", "alttext", "comment", "prompt", "raw"},
)
_SPLIT_NAMES = {"split", "subset", "set", "partition"}
_NUMBERED = re.compile(r"#\d+$")
_WORD = re.compile(r"[^\W\d_]")
_LIST_OF_TEXTS = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def image_name(cell: Any) -> str:
    """Flickr's tables number an image's rows: `a.jpg#0`."""
    name = as_text(cell).strip().replace("\\", "/")
    bare = _NUMBERED.sub("", name)
    return bare if has_image_suffix(bare) else name


def names_an_image(cell: Any) -> bool:
    if isinstance(cell, dict):
        return "bytes" in cell or "path" in cell
    return isinstance(cell, bytes) or has_image_suffix(image_name(cell))


def heads_a_column(cell: str, config: SourceConfig) -> bool:
    given = {plain(name) for name in (config.image_column, config.caption_column) if name}
    return any(plain(cell) in names for names in (given, *_IMAGE_NAMES, *_CAPTION_NAMES))


def as_text(cell: Any) -> str:
    """A missing value is empty, but the text "NA" is text."""
    if cell is None or cell != cell or isinstance(cell, dict | list):
        return ""
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def as_captions(cell: Any) -> list[str]:
    if (
        isinstance(cell, str)
        and len(cell) < MAX_CAPTION_CHARACTERS
        and _LIST_OF_TEXTS.fullmatch(cell)
    ):
        # pandas writes a list into a CSV cell as Python spells it.
        try:
            cell = ast.literal_eval(cell)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return [cell]
    if isinstance(cell, list | tuple):
        return [text for item in cell for text in as_captions(item)]
    if isinstance(cell, dict):
        return as_captions(next((cell[k] for k in ("raw", "caption", "text") if k in cell), ""))
    return [as_text(cell)]


def usual_captions(record: Mapping[str, Any], config: SourceConfig) -> list[str]:
    """Those of a record that stands alone, such as the JSON beside an image."""
    wanted = [{plain(config.caption_column)}] if config.caption_column else _CAPTION_NAMES
    names = next((found for group in wanted if (found := _named(list(record), group))), [])
    return as_captions([record[name] for name in names[:1]])


@dataclass(frozen=True)
class Columns:
    image: str
    captions: tuple[str, ...]
    split: str | None

    def captions_of(self, row: Mapping[str, Any]) -> tuple[str, ...]:
        texts = as_captions([row.get(name) for name in self.captions])
        # Of caption_1 to caption_5, an image need not fill all.
        return tuple(texts if len(self.captions) == 1 else filter(None, texts))


def choose_columns(
    names: Sequence[str], rows: Sequence[Mapping[str, Any]], config: SourceConfig, file: object
) -> Columns:
    """By the names given, else by the usual names, else by what the first rows hold."""

    def only(found: list[str], role: str) -> str:
        if len(found) == 1:
            return found[0]
        state = (
            f"could be in {' or '.join(found)}" if found else f"is in none of {', '.join(names)}"
        )
        raise CapsightError(
            f"{file}: the {role} {state}. Name its column with --{role}-column, "
            f"or in data.{role}_column."
        )

    def given(name: str, role: str) -> str:
        found = [name] if name in names else _named(names, {plain(name)})
        if not found:
            raise CapsightError(f"{file}: there is no column {name}. {suggestion(name, names)}")
        return only(found, role)

    if config.image_column:
        image = given(config.image_column, "image")
    else:
        image = only(image_columns(names, rows), "image")
    split: str | None
    if config.split_column:
        split = given(config.split_column, "split")
    else:
        split = next(iter(_named(names, _SPLIT_NAMES)), None)
    if config.caption_column:
        return Columns(image, (given(config.caption_column, "caption"),), split)

    others = [name for name in names if name not in (image, split)]
    for group in _CAPTION_NAMES:
        numbered = [name for name in others if plain(name).rstrip("0123456789") in group]
        if len({plain(name).rstrip("0123456789") for name in numbered}) == 1:
            return Columns(image, tuple(numbered), split)
        if numbered:
            only(numbered, "caption")
    wordy = [n for n in others if any(_WORD.search("".join(as_captions(r.get(n)))) for r in rows)]
    return Columns(image, (only(wordy, "caption"),), split)


def image_columns(names: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> list[str]:
    def share(name: str) -> float:
        return sum(names_an_image(row.get(name)) for row in rows) / max(1, len(rows))

    holding = [name for name in names if share(name) > 0.5]
    embedded = [n for n in holding if any(isinstance(r.get(n), dict | bytes) for r in rows)]
    candidates = embedded or holding
    named = (found for group in _IMAGE_NAMES if (found := _named(candidates or names, group)))
    return next(named, candidates)


def _named(names: Sequence[str], group: set[str]) -> list[str]:
    return [name for name in names if plain(name) in group]
