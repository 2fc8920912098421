"""The names that released programs type, as recorded from the release itself."""

import argparse
import inspect
import json
from importlib.metadata import entry_points
from pkgutil import resolve_name

import pytest

from capsight.cli.parser import build_parser
from capsight.config.loading import preset_names
from capsight.config.sweep_file import shipped_sweeps
from support import FIXTURES

RELEASED = json.loads((FIXTURES / "released/surface.json").read_text())


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_every_flag_is_there_and_means_the_same(command):
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    today = {(a.option_strings or [a.dest])[-1]: a for a in commands.choices[command]._actions}
    for flag, (*meaning, choices) in RELEASED["commands"][command].items():
        own = today.pop(flag)
        assert [type(own).__name__.strip("_"), own.nargs, own.default, own.required] == meaning
        assert set(choices or ()) <= set(own.choices or ())
    assert not [flag for flag, added in today.items() if added.required]


@pytest.mark.parametrize("name", RELEASED["flows"])
def test_every_flow_takes_its_parameters_in_their_order(name):
    flow = resolve_name(f"capsight.flows.{name}:{name}_flow")
    parameters = inspect.signature(flow.fn).parameters.items()
    today = [[key, None if own.default is own.empty else own.default] for key, own in parameters]
    assert (flow.name, today[: len(RELEASED["flows"][name])]) == (
        f"{name}-flow",
        RELEASED["flows"][name],
    )


def test_names_stored_in_users_files_resolve():
    (script,) = entry_points(group="console_scripts", name="capsight")
    assert script.value == "capsight.cli.main:main"
    assert callable(resolve_name("capsight.serving.mlflow_model:_load_pyfunc"))
    assert set(RELEASED["presets"]) <= set(preset_names())
    assert set(RELEASED["sweeps"]) <= set(shipped_sweeps())
