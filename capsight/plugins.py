"""The registries of backbones, objectives, dataset readers and evaluation tasks.

A name is only ever looked up among installed entry points, so no stored file can name code to run.
"""

from configparser import ConfigParser
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from capsight.errors import CapsightError, printable, suggestion
from capsight.utils.source_digest import source_digest

# Our own entry points are read from their source, since a served model's copy of capsight has no
# package metadata.
_BUILT_IN = ConfigParser()
_BUILT_IN.read(Path(__file__).with_name("entry_points.ini"), "utf-8")


class Registry:
    """The entry points of one kind. Nothing is imported until it is used."""

    def __init__(self, what: str) -> None:
        self.what, self._group = what, f"capsight.{what}s"
        self.built_in = dict(_BUILT_IN[self._group])

    @cached_property
    def installed(self) -> dict[str, dict[str, EntryPoint]]:
        """Other packages' entries by name, then by package."""
        found: dict[str, dict[str, EntryPoint]] = {}
        for entry in entry_points(group=self._group):
            if entry.dist and entry.dist.name != "capsight":
                found.setdefault(entry.name, {})[entry.dist.name] = entry
        return found

    def names(self) -> list[str]:
        return sorted({*self.built_in, *self.installed})

    def __contains__(self, name: str) -> bool:
        return name in self.built_in or name in self.installed

    def package_of(self, name: str) -> str | None:
        """The plug-in's package. None for a built-in one, which no plug-in can replace."""
        if name in self.built_in:
            return None
        if name not in self.installed:
            raise CapsightError(
                f"There is no {self.what} {printable(name)}. {suggestion(name, self.names())} "
                "If it is a plug-in's, install that package."
            )
        first, *others = sorted(self.installed[name])
        if others:
            raise CapsightError(
                f"{first} and {others[0]} both have a {self.what} named {name}. Uninstall one."
            )
        return first

    def code_of(self, name: str) -> dict[str, str]:
        """A digest of that plug-in's code, by what to call it. Nothing, for a built-in one."""
        names = self.installed if name == "auto" else [name]
        return {
            f"the {self.what} {name} of {package}": source_digest(entry.module)
            for name in names
            if name not in self.built_in
            for package, entry in self.installed.get(name, {}).items()
        }

    def load(self, name: str) -> Any:
        if (package := self.package_of(name)) is None:
            return EntryPoint(name, self.built_in[name], self._group).load()
        try:
            return self.installed[name][package].load()
        except Exception as error:  # It is another package's code.
            raise CapsightError(
                f"The {self.what} {name} of {package} cannot be imported ({error!r}). "
                f"Reinstall {package}; --debug shows where it fails."
            ) from error


BACKBONES, OBJECTIVES = Registry("backbone"), Registry("objective")
READERS, TASKS = Registry("reader"), Registry("task")
