"""`capsight stage`: the command behind each stage of dvc.yaml."""

import importlib
import os
import signal
from argparse import Namespace

from capsight.config.loading import load_config
from capsight.workspace import paths as layout
from capsight.workspace.dvc.watchdog import when_dvc_ends


def run(arguments: Namespace) -> None:
    # DVC passes no signal on, and would leave this process to race the next attempt.
    when_dvc_ends(lambda: os.kill(os.getpid(), signal.SIGTERM))
    os.chdir(layout.find_workspace())
    # Every section is checked by every stage, so the first one to run finds any mistake.
    config = load_config(layout.PARAMS)
    step = importlib.import_module(f"capsight.steps.{arguments.name}")
    step.run(config, *([arguments.task] if arguments.name == "evaluate" else []))
