"""`capsight stage`: the command behind each stage of dvc.yaml."""

import os
import signal
from argparse import Namespace

from capsight import steps
from capsight.pipeline.dvc.watchdog import when_dvc_ends


def run_stage(arguments: Namespace) -> None:
    # DVC passes no signal on, and would leave this process to race the next attempt.
    when_dvc_ends(lambda: os.kill(os.getpid(), signal.SIGTERM))
    steps.run_stage(arguments.name, arguments.task)
