"""What a flow does only when a worker runs it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.concurrency.sync import concurrency
from prefect.context import TaskRunContext
from prefect.events import emit_event
from prefect.runtime import deployment, flow_run
from rich.markup import escape

from capsight.errors import printable
from capsight.utils.secrets import without_secrets
from capsight.workspace.servers.deployments import JOBS, LIMIT

_SHORTEST_LEASE_SECONDS, _LONGEST_LABEL = 60, 500
# Events go by another connection than the final state, at which `--watch` stops listening.
_SECONDS_FOR_EVENTS = 1


@contextmanager
def machine_share(jobs: int = 1) -> Iterator[int]:
    """Waits for a slot of the worker's concurrency limit. Gives how many runs share the machine."""
    if not (limit := os.environ.get(LIMIT)):
        yield int(os.environ.get(JOBS, jobs))
        return
    # A killed run's slot is free once its lease has run out.
    with concurrency(
        limit, lease_duration=_SHORTEST_LEASE_SECONDS, raise_on_lease_renewal_failure=False
    ):
        yield int(os.environ[JOBS])


def announce(what: str, *lines: str) -> None:
    """Emits lines as events, since `prefect deployment run --watch` shows no state's message."""
    if not deployment.id or flow_run.parent_flow_run_id or TaskRunContext.get():
        return
    for line in lines:
        text = escape(printable(without_secrets(line)))[:_LONGEST_LABEL]
        resource = {"prefect.resource.id": f"capsight.{flow_run.id}", "prefect.resource.name": text}
        emit_event(f"capsight.{what}", resource)
    time.sleep(_SECONDS_FOR_EVENTS)
