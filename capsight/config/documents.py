"""YAML documents and dotted keys. YAML 1.2, as DVC reads it, so `1e-4` is a number."""

import io
from collections.abc import Iterable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from capsight.errors import CapsightError
from capsight.files import read_text


def parse_yaml(text: str, source: str | Path, *, keep_comments: bool = False) -> Any:
    try:
        return YAML(typ="rt" if keep_comments else "safe", pure=True).load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise CapsightError(
            f"{source}{line}: invalid YAML ({error.problem}). Check the indentation and quotes."
        ) from error
    except (YAMLError, ValueError) as error:
        raise CapsightError(f"{source}: invalid YAML ({error}). Correct the file.") from error


def read_document(path: Path, *, keep_comments: bool = False) -> dict[str, Any]:
    document = parse_yaml(read_text(path), path, keep_comments=keep_comments)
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
    """Turn `KEY=VALUE` arguments into overrides. Values are YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise CapsightError(f"--set {assignment}: expected KEY=VALUE, as in train.steps=500.")
        overrides[key.strip()] = parse_yaml(value, f"--set {assignment}")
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
    """Set dotted or nested keys in place, leaving their siblings alone."""
    for dotted, value in flatten(overrides).items():
        *parents, leaf = dotted.split(".")
        section = document
        for parent in parents:
            if not isinstance(section.get(parent), MutableMapping):
                section[parent] = {}
            section = section[parent]
        section[leaf] = value
