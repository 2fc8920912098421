"""Gives a command's flow a Prefect server."""

import atexit
import os

from capsight.utils.process import NO_TELEMETRY
from capsight.utils.terminal import report
from capsight.workspace.paths import WorkspacePaths
from capsight.workspace.servers import Servers, configured_prefect_api, running_servers


def choose_prefect(paths: WorkspacePaths) -> None:
    """Call this before importing a flow: Prefect reads its settings when it is imported."""
    os.environ.update(NO_TELEMETRY)
    if configured_prefect_api():
        return
    os.environ.update(paths.prefect_environment())
    if servers := running_servers(paths.root):
        os.environ["PREFECT_API_URL"] = servers.prefect_api
        return
    # Not Prefect's own temporary server, which Ctrl-C ends while the flow still reports to it.
    report("Starting Prefect...")
    private = Servers(paths)
    atexit.register(private.stop)  # At exit, after Prefect has delivered its last events.
    os.environ["PREFECT_API_URL"] = private.start_prefect_alone()
