"""Derives a command from an action: its flags, its help and its --json."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import cyclopts

from capsight.api.parameters import ActionParameter, call, parameters_of
from capsight.api.results import Result, as_json
from capsight.cli import flags
from capsight.errors import CapsightError

_CONVERTERS: dict[str, Callable[..., Any]] = {
    "overrides": flags.overrides,
    "reading": flags.reading,
    "labels": flags.labels,
    "where": flags.where,
    "force_reason": flags.force_reason,
}
# A repeated flag is named in the singular.
_FLAG_NAMES = {"presets": "preset", "templates": "template", "tasks": "task", "tasks_file": "tasks"}
_ALWAYS_FLAGS = ("out", "format")
_COUNTS = ("jobs", "batch_size")
_KEYWORD, _EMPTY = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
_OPTIONS = cyclopts.Group("Options")
_JSON = ActionParameter("json", bool, "print one JSON document", False, _KEYWORD)


@dataclass(frozen=True)
class Subcommand:
    action: Callable[..., Any]
    text: Callable[[Any], str | Iterable[str]] | None = attrgetter("table")
    """A function from the action's result to the text that is printed."""
    receiver: Callable[[], object] | None = None
    """Makes the object that the action is a method of."""
    has_json: bool = True
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Defaults that differ from Python's."""
    converters: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    exclusive: tuple[str, ...] = ()
    """Flags of which only one may be given."""

    def flags(self) -> list[ActionParameter]:
        found = []
        for parameter in parameters_of(self.action):
            name, default = parameter.name, self.defaults.get(parameter.name, parameter.default)
            if convert := self._converter(name):
                for flag in parameters_of(convert):
                    flag = flag._replace(help=flag.help or parameter.help)
                    found.append(flag._replace(default=default) if default is _EMPTY else flag)
            elif parameter.kind is _KEYWORD or name in _ALWAYS_FLAGS:
                found.append(parameter._replace(default=default, kind=_KEYWORD))
            else:
                kind = (
                    parameter.kind if is_variadic(parameter) else inspect.Parameter.POSITIONAL_ONLY
                )
                found.append(parameter._replace(default=default, kind=kind))
        return found + [_JSON] * self.has_json

    def for_cyclopts(self) -> Callable[..., None]:
        """A function with the command's signature, which runs it."""
        group = cyclopts.Group(validator=cyclopts.validators.MutuallyExclusive(), show=False)
        parameters = [self._for_cyclopts(flag, group) for flag in self.flags()]
        signature = inspect.Signature(parameters)

        def run(*arguments: Any, **keywords: Any) -> None:
            (bound := signature.bind(*arguments, **keywords)).apply_defaults()
            self._run(bound.arguments)

        run.__doc__ = self.action.__doc__
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        vars(run)["__signature__"] = signature
        return run

    def _for_cyclopts(self, flag: ActionParameter, exclusive: cyclopts.Group) -> inspect.Parameter:
        is_needed = is_variadic(flag) and "default:" not in flag.help
        options = cyclopts.Parameter(
            name=flag_name(flag) if flag.kind is _KEYWORD else None,
            help=flag.help,
            converter=_as_typed if flag.type == str | None else None,
            negative=None if flag.default is True else (),
            json_list=False,
            allow_repeating=True,
            required=is_needed or None,
            show_default=bool(flag.default) and flag.default is not _EMPTY,
            validator=cyclopts.validators.Number(gte=1) if flag.name in _COUNTS else None,
            group=(_OPTIONS, exclusive)[: 1 + (flag.name in self.exclusive)]
            if flag.kind is _KEYWORD
            else None,
        )
        return flag.annotated(options)

    def _converter(self, name: str) -> Callable[..., Any] | None:
        return self.converters.get(name) or _CONVERTERS.get(name)

    def _run(self, given: dict[str, Any]) -> None:
        arguments = dict(self.defaults)
        for name in (parameter.name for parameter in parameters_of(self.action)):
            if convert := self._converter(name):
                arguments[name] = convert(**{f.name: given[f.name] for f in parameters_of(convert)})
            else:
                arguments[name] = given[name]
        action = getattr(self.receiver(), self.action.__name__) if self.receiver else self.action
        result = call(action, arguments)
        if given.get("json"):
            print(json.dumps(as_json(result), indent=2))
        elif self.text:
            text = self.text(result)
            for line in [text] if isinstance(text, str) else text:
                print(line, flush=True)
        if isinstance(result, Result) and (failure := result.failure()):
            raise CapsightError(failure)


def _as_typed(_: object, tokens: Sequence[cyclopts.Token]) -> str:
    """Keeps the word "none" as text, which cyclopts would read as None."""
    return tokens[-1].value


def flag_name(flag: ActionParameter) -> str:
    return f"--{_FLAG_NAMES.get(flag.name, flag.name).replace('_', '-')}"


def is_variadic(parameter: ActionParameter) -> bool:
    return parameter.kind is inspect.Parameter.VAR_POSITIONAL
