"""The real DVC, with a stage that only waits."""

import json
import shlex
import sys
import time

import pytest

from running import are_gone, running, until
from support import sh

pytestmark = pytest.mark.pipeline
PROGRAM = """
import sys, time
import capsight.steps
from capsight.cli.main import main

def work(*_):
    print("at work", flush=True)
    time.sleep(30)
    sys.exit("left behind")

capsight.steps.run_stage = work
sys.argv[1:] = ["stage", "pretrain"]
sys.exit(main())
"""
WAITS = f"{shlex.quote(sys.executable)} waits.py"
# Bash becomes a lone command. Debian's sh stays, as every shell does that has more to run.
LAUNCHES = {
    "bash": ({"SHELL": "bash"}, WAITS),
    "no SHELL": ({}, WAITS),
    "a shell that stays": ({"SHELL": "bash"}, f"{WAITS}; true"),
    "a launcher": ({}, f"sh -c {shlex.quote(f'{WAITS}; true')}; true"),
}


def pipeline(root, command):
    sh("dvc", "init", "--no-scm", cwd=root)
    (root / "waits.py").write_text(PROGRAM)
    (root / "dvc.yaml").write_text(json.dumps({"stages": {"waits": {"cmd": command}}}))


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_stage_stops_with_dvc_whatever_stands_between(tmp_path, launch):
    environment, command = LAUNCHES[launch]
    pipeline(tmp_path, command)
    with running("dvc", "repro", cwd=tmp_path, env=environment) as dvc:
        dvc.awaits("at work")
        family = dvc.family()
        dvc.process.kill()
        until(lambda: are_gone(family))
    assert dvc.said.endswith("at work\nInterrupted.\n")


@pytest.mark.parametrize("environment", [{}, {"DVC_STAGE": "of another pipeline"}])
def test_a_stage_outlives_what_started_dvc(tmp_path, environment):
    pipeline(tmp_path, f"{WAITS}; true")
    with running("sh", "-c", "dvc repro; true", cwd=tmp_path, env=environment) as terminal:
        terminal.awaits("at work")
        family = terminal.family()
        (dvc,) = (process for process in family if process.ppid() == terminal.process.pid)
        terminal.process.kill()
        time.sleep(1)
        said_meanwhile = terminal.said
        dvc.kill()
        until(lambda: are_gone(family))
    assert said_meanwhile.endswith("at work\n")
    assert terminal.said.endswith("at work\nInterrupted.\n")
