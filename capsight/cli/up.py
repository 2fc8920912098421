"""`capsight up`."""

import contextlib
import shlex
import signal
import sys
import time
from argparse import Namespace
from types import FrameType

from capsight.workspace import layout
from capsight.workspace.environment import scripts_folder, without_credentials
from capsight.workspace.servers import Addresses, Servers

_STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


def run(arguments: Namespace) -> None:
    servers = Servers(layout.find_workspace())
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop_once)
    print("Starting Prefect and MLflow...", file=sys.stderr, flush=True)
    with (
        contextlib.suppress(KeyboardInterrupt),
        servers.running(arguments.prefect_port, arguments.mlflow_port) as addresses,
    ):
        print(_instructions(addresses), flush=True)
        while True:
            servers.check()
            time.sleep(1)


def _stop_once(number: int, frame: FrameType | None) -> None:
    # A second Ctrl-C must not cut the stopping short and leave servers behind.
    for other in _STOP_SIGNALS:
        signal.signal(other, signal.SIG_IGN)
    raise KeyboardInterrupt


def _instructions(addresses: Addresses) -> str:
    return f"""
Prefect  {without_credentials(addresses.prefect_ui)}
MLflow   {addresses.mlflow_ui}

In a second terminal:

  export PATH={shlex.quote(scripts_folder())}:"$PATH"
  export PREFECT_API_URL={shlex.quote(without_credentials(addresses.prefect_api))} DO_NOT_TRACK=true
  prefect deployment run pretrain-flow/local --watch

To change values for one run, add: -p 'overrides={{"train.steps": 500}}'
Ctrl-C stops everything."""
