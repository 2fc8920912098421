"""`capsight stage`: the command behind each stage of dvc.yaml."""

import importlib
import os
import signal
from argparse import Namespace

from capsight.config.loading import load_config
from capsight.interrupts import when_the_parent_ends
from capsight.workspace import layout


def run(arguments: Namespace) -> None:
    if "DVC_STAGE" in os.environ:
        # DVC passes no signal on, and would leave this process to race the next attempt.
        when_the_parent_ends(os.getppid(), lambda: os.kill(os.getpid(), signal.SIGTERM))
    os.chdir(layout.find_workspace())
    # Every section is checked by every stage, so the first one to run finds any mistake.
    config = load_config(layout.PARAMS)
    step = importlib.import_module(f"capsight.steps.{arguments.name}")
    step.run(config, *([arguments.task] if arguments.name == "evaluate" else []))
