"""The installed package, away from the checkout."""

import json
import re
import sys
import zipfile

import pytest

from support import CHECKOUT, copy_checkout, install, sh, shell_blocks

pytestmark = [pytest.mark.pipeline, pytest.mark.xdist_group("installed")]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    sh(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=source)
    return next(folder.glob("*.whl"))


def test_the_wheel_and_a_git_url_install_the_same_single_package(source, wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        files = {n: archive.read(n) for n in archive.namelist() if ".dist-info/" not in n}
    tracked = sh(
        "git", "ls-files", "capsight", "flows", "models", "steps", cwd=source
    ).stdout.split()
    assert set(files) == {"capsight/" + name.removeprefix("capsight/") for name in tracked}
    packages = install(f"git+{source.as_uri()}", tmp_path)
    assert {name: (packages / name).read_bytes() for name in files} == files


def test_the_default_run_visibly_learns_beside_a_users_own_models(wheel, tmp_path):
    install(wheel, tmp_path / "venv")
    capsight, root = tmp_path / "venv/bin/capsight", tmp_path / "project"
    root.mkdir()
    (root / "models.py").write_text("raise SystemExit('the wrong models was imported')\n")
    on_the_path = {"PYTHONPATH": str(root)}
    sh(capsight, "init", cwd=root, env=on_the_path)
    done = sh(capsight, "run", "--json", cwd=root, env=on_the_path)

    results = json.loads(done.stdout)
    assert "step 500/1000" in done.stderr
    assert (results["model"], results["version"]) == ("models:/capsight@candidate", 1)
    assert results["evaluate"]["captions"]["exact_match"] > 0.8
    probe = results["evaluate"]["shapes"]
    assert probe["top1"] > probe["top1_untrained"] + 0.4

    # The README's commands after `make run`, which leaves just such a workspace.
    (root / ".venv/bin").mkdir(parents=True)
    (root / ".venv/bin/activate").write_text(f'PATH="{capsight.parent}:$PATH"')
    script = shell_blocks(CHECKOUT / "README.md").split("runs the tests\n")[1]
    said = sh("bash", "-ec", script, cwd=root).stdout
    assert re.search(r"(?s)000000.png\s+a .*exact_match.*models:/capsight/1: promoted", said)


@pytest.mark.slow
def test_make_run_works_in_a_fresh_clone(tmp_path):
    command = re.search(r"(?m)^make run.*", shell_blocks(CHECKOUT / "README.md"))[0]
    said = sh("bash", "-ec", command, cwd=copy_checkout(tmp_path), timeout=1800).stdout
    assert "models:/capsight@candidate is version 1." in said
