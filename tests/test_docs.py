"""The manual agrees with the code, and the install with its lock."""

import re
import runpy
import shlex
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from capsight.cli.main import build_app
from capsight.config.documents import parse_assignments
from capsight.config.loading import config_from_presets
from capsight.errors import CapsightError
from capsight.pipeline.sweeps.pruning import import_optuna
from capsight.utils.extras import EXTRAS
from support import CHECKOUT, sh, shell_blocks

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]


def test_the_generated_reference_is_up_to_date():
    pages = runpy.run_path(str(CHECKOUT / "scripts/write_reference.py"))["pages"]()
    assert {path: path.read_text() for path in pages} == pages, "run `make docs`"


def test_the_site_builds_with_no_broken_link(tmp_path):
    sh("mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=CHECKOUT)
    links = re.findall(r"\]\((docs/[^)#]+)", (CHECKOUT / "README.md").read_text())
    assert links
    assert [link for link in links if not (CHECKOUT / link).exists()] == []


def test_every_command_in_the_manual_has_real_flags_and_keys():
    script = "".join(map(shell_blocks, PAGES)).replace("\\\n", " ")
    commands = [
        shlex.split(item, comments=True)
        for item in re.findall(r"(?m)(?:^|&& )capsight ([^&\n]+)", script)
    ]
    assert len(commands) > 40
    app = build_app()
    for words in commands:
        _, given, _ = app.parse_args(words, exit_on_error=False)
        if "tried" not in words:  # That one needs the example plug-in.
            flags = given.arguments
            config_from_presets(flags.get("presets", ()), parse_assignments(flags.get("set", ())))


def test_the_lock_meets_every_requirement_and_names_no_host():
    text = (CHECKOUT / "requirements.lock").read_text()
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    locked = {
        pin.name: str(pin.specifier)[2:] for pin in pins if not pin.marker or pin.marker.evaluate()
    }
    extras = [line for item in PROJECT["optional-dependencies"].values() for line in item]
    for wanted in map(Requirement, [*PROJECT["dependencies"], *extras]):
        version = locked[canonicalize_name(wanted.name)]
        assert version in wanted.specifier, "run scripts/lock"
        if wanted.name in ("dvc", "mlflow", "prefect"):
            assert f">={version}" in map(str, wanted.specifier)
    assert not re.search(r"://|--(index|find|extra)", text)


def test_a_missing_extra_gives_the_command_for_this_environment(monkeypatch):
    assert {name: PROJECT["optional-dependencies"][name] for name in EXTRAS} == EXTRAS
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(CapsightError) as caught:
        import_optuna()
    assert shlex.split(str(caught.value).split("`")[1]) == [
        sys.executable,
        "-m",
        "pip",
        "install",
        "optuna>=4",
    ]
