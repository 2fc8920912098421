"""YAML documents and dotted keys. YAML 1.2, as DVC reads it, so `1e-4` is a number."""

import copy
import io
import re
from collections.abc import Iterable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from capsight.errors import CapsightError
from capsight.utils.files import read_text
from capsight.utils.limits import MAX_NESTING, MAX_YAML_VALUES, TOO_DEEP

_TEXT_KEY = re.compile(
    r"(data|.+\.reading)\.(path|files|images|sheet|\w+_column)|(evaluate|.+\.tasks)\.[\w-]+\.data"
)
_ODD_SPACE = re.compile(r"(?m)^ *+(?:- *+)?(?:[\w./-]++: *+)?[\u00a0\u2007\u202f]")
"""In the indentation, or between a key and its value."""
_YAML_TEXT = re.compile(r"""null|Null|NULL|~||".*"|'.*'""", re.DOTALL)


def parse_yaml(text: str, source: str | Path, *, keep_comments: bool = False) -> Any:
    # The parser would take minutes to get as far as its own limit.
    if re.search(rf"(?:[\[{{]\s*){{{MAX_NESTING + 1}}}", text):
        raise CapsightError(f"{source}: {TOO_DEEP}. Flatten it.")
    if found := _ODD_SPACE.search(text):
        number = text.count("\n", 0, found.end()) + 1
        raise CapsightError(
            f"{source}, line {number}: it has a no-break space, as text from a web page may. "
            "Type a plain space in its place."
        )
    try:
        document = YAML(typ="rt" if keep_comments else "safe", pure=True).load(text)
    except RecursionError as error:
        raise CapsightError(f"{source}: {TOO_DEEP}. Flatten it.") from error
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise CapsightError(
            f"{source}{line}: invalid YAML ({error.problem}). Check the indentation and quotes."
        ) from error
    except (YAMLError, ValueError) as error:
        raise CapsightError(f"{source}: invalid YAML ({error}). Correct the file.") from error
    _check_size(document, source)
    return document


def _check_size(document: Any, source: str | Path) -> None:
    """Limits a document's size with its aliases expanded, since a few can make billions."""
    level, count = [document], 0
    for _ in range(MAX_NESTING + 1):
        holders = [value for value in level if isinstance(value, Mapping | list)]
        if not holders:
            return
        if (count := count + sum(map(len, holders))) > MAX_YAML_VALUES:
            raise CapsightError(f"{source}: over the limit of {MAX_YAML_VALUES:,} values. Cut it.")
        level = [v for h in holders for v in (h.values() if isinstance(h, Mapping) else h)]
    raise CapsightError(f"{source}: {TOO_DEEP}. Flatten it.")


def read_document(
    path: Path, *, keep_comments: bool = False, text: str | None = None
) -> dict[str, Any]:
    document = parse_yaml(
        read_text(path) if text is None else text, path, keep_comments=keep_comments
    )
    if not isinstance(document, dict):
        raise CapsightError(f"{path}: expected `key: value` lines at the top level.")
    return document


def dump_yaml(document: Any) -> str:
    yaml = YAML()
    yaml.width = 200
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn `KEY=VALUE` arguments into overrides. Values are YAML, but for paths and names."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise CapsightError(f"--set {assignment}: expected KEY=VALUE, as in train.steps=500.")
        key, text = key.strip(), value.strip()
        # YAML has other uses for a pattern's stars and braces, and for # in a name.
        is_text = text.startswith("*") or (
            _TEXT_KEY.fullmatch(key) and not _YAML_TEXT.fullmatch(text)
        )
        overrides[key] = text if is_text else parse_yaml(value, f"--set {assignment}")
    return overrides


def flatten(document: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in document.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def apply_overrides(document: MutableMapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Set dotted or nested keys in place, leaving their siblings alone. null removes a task."""
    for dotted, value in flatten(overrides).items():
        *parents, leaf = dotted.split(".")
        section = document
        for parent in parents:
            if not isinstance(section.get(parent), MutableMapping):
                section[parent] = {}
            section = section[parent]
        section[leaf] = copy.deepcopy(value)
        if value is None and parents in (["evaluate"], ["train", "checks", "tasks"]):
            del section[leaf]
