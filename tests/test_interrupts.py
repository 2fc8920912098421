"""Each program is its own process, and signals itself at one exact place."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, os, signal, time, weakref
from capsight.utils.interrupts import interrupt_once

def ask(*_):
    signal.raise_signal(signal.{name})

class Asks:
    __del__ = ask

interrupt_once()
try:
    {place}
    time.sleep(20)
    print("lost")
except KeyboardInterrupt:
    ask()
    time.sleep(0.2)
    print("cleaned up")
"""
GUARDED_IMPORT = """
import __main__
try:
    __main__.ask()
except BaseException:
    print("cut short")
"""
PLACES = {
    "anywhere": "ask()",
    "finalizer": "Asks()",
    "finalizers in a row": "[Asks(), Asks(), Asks()]",
    "weak reference": "kept = weakref.ref({1}, ask)",
    "fork hook": "os.register_at_fork(after_in_parent=ask); os.fork() or os._exit(0)",
    "import": "import guarded",
}


def run(program, folder):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("place", PLACES)
def test_a_request_to_stop_is_heard_once_wherever_it_lands(tmp_path, place, name):
    (tmp_path / "guarded.py").write_text(GUARDED_IMPORT)
    done = run(PROGRAM.format(name=name, place=PLACES[place]), tmp_path)
    assert (done.stdout, done.stderr, done.returncode) == ("cleaned up\n", "", 0)


def test_a_request_during_exit_spares_the_remaining_clean_ups(tmp_path):
    last = "atexit.register(lambda: (time.sleep(0.3), print('cleaned up')))"
    place = f"{last}; atexit.register(ask); raise SystemExit"
    done = run(PROGRAM.format(name="SIGTERM", place=place), tmp_path)
    assert (done.stdout, done.stderr, done.returncode) == ("cleaned up\n", "", 0)


def test_other_errors_of_finalizers_are_still_shown(tmp_path):
    place = "kept = weakref.ref({1}, lambda _: 1 / 0); ask()"
    assert "ZeroDivisionError" in run(PROGRAM.format(name="SIGTERM", place=place), tmp_path).stderr


def test_every_command_answers_sigterm(tmp_path):
    program = """
import signal, sys
import capsight.data.prepare.inspection
from capsight.cli.main import main

capsight.data.prepare.inspection.inspect = lambda *_: signal.raise_signal(signal.SIGTERM)
sys.argv[1:] = ["inspect", "."]
sys.exit(main())
"""
    done = run(program, tmp_path)
    assert (done.stderr, done.returncode) == ("Interrupted.\n", 130)


def test_a_request_as_a_loader_forks_waits_for_the_fork_to_end(tmp_path):
    # Cut short, the hooks of a fork would leave the lock of `logging` held.
    program = """
import os, signal, torch
from capsight.utils.interrupts import interrupt_once
from capsight.training.loading.data_loader import prefetch

def hook():
    signal.raise_signal(signal.SIGTERM)
    print("whole", flush=True)

os.register_at_fork(after_in_parent=hook)
interrupt_once()
try:
    list(prefetch(str, range(9), 1, torch.device("cpu")))
except KeyboardInterrupt:
    print("stopped")
"""
    done = run(program, tmp_path)
    assert (done.stdout, done.stderr, done.returncode) == ("whole\nstopped\n", "", 0)


@pytest.mark.parametrize(
    "work", ["in_processes(str, range(3), 1)", "prefetch(str, range(3), 1, torch.device('cpu'))"]
)
def test_ctrl_c_does_not_reach_a_worker_that_is_still_importing(tmp_path, work):
    # A spawned worker imports the program first. A loader's are spawned on macOS.
    program = f"""
import multiprocessing, signal

if __name__ != "__main__":
    signal.raise_signal(signal.SIGINT)
else:
    import torch
    from capsight.utils.parallel import in_processes
    from capsight.training.loading.data_loader import prefetch

    from capsight.utils.process import claim_process

    claim_process()
    multiprocessing.set_start_method("spawn")
    print(*{work})
    print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""
    (tmp_path / "program.py").write_text(program)
    done = run("import runpy; runpy.run_path('program.py', run_name='__main__')", tmp_path)
    assert (done.stdout, done.stderr, done.returncode) == ("0 1 2\nset()\n", "", 0)


def test_a_worker_does_not_run_its_callers_script_again(tmp_path):
    program = (
        "from capsight.utils.parallel import in_processes\nprint(*in_processes(str, range(3), 1))"
    )
    (tmp_path / "program.py").write_text(program)
    done = run("import runpy; runpy.run_path('program.py', run_name='__main__')", tmp_path)
    assert (done.stdout, done.stderr, done.returncode) == ("0 1 2\n", "", 0)
