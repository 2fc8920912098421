"""Writes the reference of commands, parameters and the Python API from the code: `make docs`."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

import capsight
from capsight.api import results
from capsight.api.parameters import ActionParameter, parameters_of
from capsight.cli.command import flag_name, is_variadic
from capsight.cli.main import COMMANDS
from capsight.config.base import types_in
from capsight.config.params_writer import SECTIONS
from capsight.config.schema import Config, ScenesConfig
from capsight.config.sections.data import SourceConfig
from capsight.config.sections.promotion import Gate
from capsight.config.sections.tasks import TaskConfig
from capsight.config.stage_names import Stage
from capsight.inference.model import Model
from capsight.plugins import TASKS

FOLDER = Path(__file__).resolve().parent.parent / "docs/reference"
NOTICE = "<!-- Written by scripts/write_reference.py. Change the code, and run `make docs`. -->"
# Sections that lie under names of the user's choice.
NAMED: dict[str, tuple[str, type[BaseModel]]] = {
    "generate": ("scenes", ScenesConfig),
    "promotion.gates": ("METRIC", Gate),
}
_INTERNAL = {"here", "open_bundle", "identify", "resolve", "feature_cache", "review_files"}
_INTERNAL |= {"stored_verdicts"}


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [list(header), *([cell.replace("*", r"\*") for cell in row] for row in rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "An error prints `error: ...` and exits with status 1; wrong usage exits with 2. "
        "`--debug`, or `CAPSIGHT_DEBUG=1` for `dvc repro` and workers, adds the traceback. "
        "With `--json`, standard output is [one JSON document](stability.md#json-output), and "
        "all else goes to standard error."
    )
    for name, command in COMMANDS.items():
        yield f"## {name}"
        yield str(command.action.__doc__)
        yield table(["argument", "meaning"], map(_described, command.flags()))


def _described(flag: ActionParameter) -> list[str]:
    kinds = get_args(flag.type) if type(None) in get_args(flag.type) else [flag.type]
    choices = (
        list(kinds[0])
        if kinds[0] is Stage
        else get_origin(kinds[0]) is Literal and get_args(kinds[0])
    )
    value = "{" + ",".join(choices) + "}" if choices else flag.name.upper()
    is_required, notes = flag.default is inspect.Parameter.empty, ""
    if flag.kind is inspect.Parameter.KEYWORD_ONLY:
        value = "KEY=VALUE" if flag.name == "set" else value if choices else "VALUE"
        usage = flag_name(flag) + f" {value}" * (flag.type is not bool)
        if flag.default is True:
            return [f"`--no-{usage.removeprefix('--')}`", f"do not {flag.help}"]
        notes = " (required)" * is_required + " (repeatable)" * (flag.type == list[str])
    else:
        usage = f"{value}..." if is_variadic(flag) else value if is_required else f"[{value}]"
    default = f"; default: {flag.default}" if flag.default and not is_required else ""
    return [f"`{usage}`", flag.help + default + notes]


def parameters() -> Iterator[str]:
    yield "# Parameters"
    yield (
        "Every key of `params.yaml`. The file shows those that matter for its model; add any "
        "other. The defaults train a small captioner from scratch, and a "
        "[preset](models.md#presets) changes some of them."
    )
    header = ["key", "default", "meaning"]
    for key in SECTIONS:
        field = Config.model_fields[key]
        yield f"## {key}"
        yield str(field.description)
        if key != "evaluate":
            yield table(header, _inside(key, field.annotation))
            continue
        yield "Every task has a `kind`, and takes:"
        yield table(header, _rows("", TaskConfig, ["kind"]))
        for kind in TASKS.built_in:
            task = TASKS.load(kind)
            same = [
                k
                for k, base_field in TaskConfig.model_fields.items()
                if base_field.default == task.model_fields[k].default
            ]
            yield f"### {kind}"
            yield table(header, _rows("", task, ["kind", *same]))


def _inside(key: str, annotation: Any) -> Iterator[list[str]]:
    if key in NAMED:
        yield from _rows(f"{key}.{NAMED[key][0]}.", NAMED[key][1])
    for kind in types_in(annotation) - {SourceConfig, TaskConfig, ScenesConfig, Gate}:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from _rows(f"{key}.", kind)


def _rows(prefix: str, section: type[BaseModel], but: Iterable[str] = ()) -> Iterator[list[str]]:
    for key in (entry for entry in section.model_fields if entry not in but):
        field = section.model_fields[key]
        assert field.description, f"{section.__name__}.{key} has no description"
        has_none = field.is_required() or isinstance(field.default, BaseModel)
        default = (
            "" if has_none else f"<code>{json.dumps(field.default).replace('|', '&#124;')}</code>"
        )
        yield [f"`{prefix}{key}`", default, field.description]
        yield from _inside(prefix + key, field.annotation)


def python() -> Iterator[str]:
    yield "# Python API"
    yield "The commands call this same code. See also [Using the Python API](python-notes.md)."
    yield "## Functions"
    yield from _documented("capsight.load", capsight.load)
    for kind in (capsight.Workspace, Model):
        yield f"## {kind.__name__}"
        yield inspect.cleandoc(kind.__doc__ or "")
        members = {
            name: member
            for base in reversed(kind.__mro__[:-1])
            for name, member in vars(base).items()
        }
        if kind is not Model:
            yield from _documented("Workspace", members["__init__"])
        for name in sorted(members.keys() - _INTERNAL):
            if not name.startswith("_"):
                yield from _documented(f"{kind.__name__}.{name}", getattr(kind, name))
    yield "## Results"
    yield "Each is frozen, and its `as_json()` is what the command prints with `--json`."
    kinds = (
        kind
        for kind in vars(results).values()
        if isinstance(kind, type) and results.Result in kind.__mro__[1:]
    )
    yield table(
        ["class", "attributes"],
        (
            [f"`{kind.__name__}`", ", ".join(f"`{name}`" for name in _attributes(kind))]
            for kind in kinds
        ),
    )
    yield "## Errors"
    errors = (
        error
        for error in map(vars(capsight).get, capsight.__all__)
        if isinstance(error, type) and issubclass(error, Exception)
    )
    yield table(
        ["class", "meaning"],
        ([f"`capsight.{error.__name__}`", str(error.__doc__)] for error in errors),
    )


def _attributes(kind: Any) -> list[str]:
    properties = [name for name, member in vars(kind).items() if isinstance(member, property)]
    return [entry.name for entry in dataclasses.fields(kind)] + properties


def _documented(name: str, member: Any) -> Iterator[str]:
    assert member.__doc__, f"{name} has no docstring"
    yield f"### {name}"
    if not isinstance(member, property):
        signature = inspect.signature(member)
        given = [
            p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
        ]
        call = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(given)))
        result = signature.return_annotation
        result = result if isinstance(result, str) else inspect.formatannotation(result)
        result = re.sub(r"numpy\.ndarray\[.*", "ndarray", result)
        yield (
            f"`{name.rpartition('.')[2]}{call}`"
            + f" → `{re.sub(r'[a-z_.]+[.]', '', result)}`" * (result != "None")
        )
    yield inspect.cleandoc(member.__doc__).replace("``", "`")
    if not isinstance(member, property) and (described := parameters_of(member)):
        yield table(["argument", "meaning"], ([f"`{p.name}`", p.help] for p in described))


def pages() -> dict[Path, str]:
    return {
        FOLDER / f"{page.__name__}.md": "\n\n".join([*page(), NOTICE]) + "\n"
        for page in (commands, parameters, python)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
