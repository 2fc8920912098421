"""`capsight up`."""

import contextlib
import shlex
import sys
import time
from argparse import Namespace

from capsight.workspace import paths as layout
from capsight.workspace.environment import scripts_folder, without_credentials
from capsight.workspace.servers import Addresses, Servers


def run(arguments: Namespace) -> None:
    servers = Servers(layout.find_workspace())
    print("Starting Prefect and MLflow...", file=sys.stderr, flush=True)
    with (
        contextlib.suppress(KeyboardInterrupt),
        servers.running(arguments.prefect_port, arguments.mlflow_port) as addresses,
    ):
        print(_instructions(addresses), flush=True)
        while True:
            servers.check()
            time.sleep(1)


def _instructions(addresses: Addresses) -> str:
    return f"""
Prefect  {without_credentials(addresses.prefect_ui)}
MLflow   {addresses.mlflow_page("/experiments")}

In a second terminal:

  export PATH={shlex.quote(scripts_folder())}:"$PATH"
  export PREFECT_API_URL={shlex.quote(without_credentials(addresses.prefect_api))} DO_NOT_TRACK=true
  prefect deployment run pretrain-flow/local --watch

To change values for one run, add: -p 'overrides={{"train.steps": 500}}'
Ctrl-C stops everything."""
