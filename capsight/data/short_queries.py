"""The short texts that people search by: values of descriptive columns, and words of captions."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

import regex

from capsight.data.io.cells import as_flag
from capsight.data.io.column_names import SPLIT_NAMES, is_bookkeeping, named, plain
from capsight.data.shards import Shards
from capsight.data.text.appearance import looks_like, usual_length
from capsight.errors import CapsightError, printable, suggestion
from capsight.utils.charsets import valid_text

_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]{2,}")
_FUNCTION_WORD = re.compile(
    "the|and|are|was|were|has|have|had|its|his|her|their|them|they|this|that|these|those|there"
    "|with|without|for|from|into|onto|over|under|near|next|while|some|any|all|each|other|another"
    "|very|which|who|what|where|also|but|not|been|being|can|will|your|our|out|off|than|then"
)
_MOST_WORDS, _LONGEST_IN_WORDS, _IMAGES_OF_A_VALUE, _ROWS_LOOKED_AT = 1000, 6, 3, 20_000


def descriptive_columns(
    rows: Sequence[Mapping[str, Any]], wanted: Literal["auto"] | Sequence[str]
) -> list[str]:
    """With `auto`, the columns of a few words that many images share."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if wanted != "auto":
        for name in (name for name in wanted if not named(names, {plain(name)})):
            hint = suggestion(name, names)
            raise CapsightError(printable(f"data.query_columns: there is no column {name}. {hint}"))
        return named(names, set(map(plain, wanted)))

    def is_descriptive(name: str) -> bool:
        some = rows[:: len(rows) // _ROWS_LOOKED_AT + 1]
        values = [value for row in some for value in cell_values(row.get(name))]
        is_shared = 1 < len(set(values)) <= len(values) / _IMAGES_OF_A_VALUE
        return is_shared and not looks_like(values) and usual_length(values) < _LONGEST_IN_WORDS

    usual = (name for name in names if not (is_bookkeeping(name) or plain(name) in SPLIT_NAMES))
    return list(filter(is_descriptive, usual))


def cell_values(cell: Any) -> list[str]:
    """A cell's texts: it may list several, or a path such as `Food > Dairy`."""
    texts = cell if isinstance(cell, list) else [cell]
    parts = (part for text in texts if isinstance(text, str) for part in re.split("[|;,>]", text))
    values = (valid_text(" ".join(part.replace("_", " ").split())) for part in parts)
    return [value for value in values if _WORD.search(value) and as_flag(value) is None]


def column_queries(
    cells: Iterable[str], wanted: Literal["auto"] | Sequence[str]
) -> tuple[list[str], list[list[str]]]:
    """The columns, and each row's values in them. `cells` are each row's, as JSON."""
    rows = list(map(json.loads, cells))
    names = descriptive_columns(rows, wanted)
    return names, [[value for n in names for value in cell_values(row.get(n))] for row in rows]


def short_queries(shards: Shards, rows: Sequence[int], fewest_images: int) -> dict[int, list[str]]:
    """The short queries by row: those that several of these images share, but not most."""
    stored, found = shards.column_queries(), defaultdict[int, dict[str, str]](dict)
    words = Counter[str]()
    for row in rows:
        captions = shards.value(row, "captions")
        names = [text.strip() for text in captions if len(text.split()) <= _LONGEST_IN_WORDS]
        found[row] = {text.casefold(): text for text in (*names, *(stored[row] if stored else ()))}
        words.update(_words(captions))
    commonest = (word for word, count in words.most_common() if 2 * count <= len(rows))
    kept = set(islice(commonest, _MOST_WORDS))
    for row in rows:
        found[row] = {w: w for w in _words(shards.value(row, "captions")) if w in kept} | found[row]
    images = Counter(key for texts in found.values() for key in texts)
    spelling = {key: text for texts in found.values() for key, text in texts.items()}
    return {
        row: [spelling[key] for key in texts if fewest_images <= images[key] < len(rows)]
        for row, texts in found.items()
    }


def _words(captions: Sequence[str]) -> list[str]:
    found = dict.fromkeys(_WORD.findall(" ".join(captions).lower()))
    return [word for word in found if not _FUNCTION_WORD.fullmatch(word)]
