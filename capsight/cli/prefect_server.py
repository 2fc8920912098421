"""Gives a command's flow a Prefect server."""

import atexit
import os
from collections.abc import Callable

from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.process import NO_TELEMETRY, import_quickly
from capsight.utils.terminal import report
from capsight.workspace.servers.local import Servers, configured_prefect_api, running_servers


def choose_prefect(paths: WorkspacePaths, is_needed: Callable[[], bool] = lambda: True) -> bool:
    """Call this before importing a flow: Prefect reads its settings when it is imported.

    Gives whether there is a server. `is_needed` is asked while a private one starts.
    """
    os.environ.update(NO_TELEMETRY)
    if configured_prefect_api():
        return True
    os.environ.update(paths.prefect_environment())
    if servers := running_servers(paths.root):
        os.environ["PREFECT_API_URL"] = servers.prefect_api
        return True
    # Not Prefect's own temporary server, which Ctrl-C ends while the flow still reports to it.
    private = Servers(paths)
    atexit.register(private.stop)  # At exit, after Prefect has delivered its last events.
    with private.starting_prefect_alone() as (address, wait):
        if not is_needed():
            private.stop()
            return False
        report("Starting Prefect...")
        os.environ["PREFECT_API_URL"] = address
        import_quickly("capsight.flows.support")
        wait()
    return True
