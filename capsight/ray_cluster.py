"""The connection to Ray, and an ordered map over it."""

import logging
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from capsight.config.sections.runtime import RayConfig
from capsight.errors import CapsightError, TransientError, explained_os_error
from capsight.utils.extras import install_command
from capsight.utils.process import claim_process

Item = TypeVar("Item")
Result = TypeVar("Result")


def named_cluster(config: RayConfig) -> str | None:
    return config.address or os.environ.get("RAY_ADDRESS") or None


@contextmanager
def connected(config: RayConfig, local_cpus: int | None = None) -> Iterator[Any]:
    """Yields the module `ray`. With no cluster named, one is started here, on loopback."""
    address = named_cluster(config)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Else a wrong address is tried for many minutes.
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "3")
    if not address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    try:
        import ray
    except ImportError as error:
        raise CapsightError(f"Ray is not installed. Run {install_command('ray')}.") from error
    local: dict[str, Any] = {"num_cpus": local_cpus, "include_dashboard": False}
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(
            address or "local",
            log_to_driver=False,
            logging_level=logging.ERROR,
            **({} if address else local),
        )
    except (ConnectionError, ValueError) as error:
        raise TransientError(
            f"Ray at {address} cannot be reached ({error}). Check runtime.ray.address, "
            f"and run this on one of the cluster's nodes."
        ) from error
    signal.signal(signal.SIGTERM, handler)  # Ray's own would exit before a checkpoint.
    try:
        yield ray
    finally:
        ray.shutdown()


def become_worker(shared: Path) -> None:
    claim_process()
    if not shared.is_dir():
        raise CapsightError(
            f"{shared} is missing on one of Ray's nodes. Mount the workspace there, at that path."
        )


def on_cluster(
    work: Callable[[Item], Result], items: Iterable[Item], config: RayConfig, shared: Path
) -> Iterator[Result]:
    """Reads no further ahead than the cluster has cores."""
    with connected(config) as ray:
        task = ray.remote(max_retries=config.restarts)(_on_a_worker)
        pending: deque[Any] = deque()

        def oldest() -> Result:
            try:
                result = ray.get(pending.popleft())
            except ray.exceptions.WorkerCrashedError as error:
                raise TransientError(
                    "A Ray worker died, and again on each of runtime.ray.restarts. Run the same "
                    "command again: finished work is kept."
                ) from error
            if isinstance(result, CapsightError):
                raise result
            return result

        for item in items:
            pending.append(task.remote(shared, work, item))
            if len(pending) > ray.cluster_resources().get("CPU", 1) + 1:
                yield oldest()
        while pending:
            yield oldest()


def _on_a_worker(
    shared: Path, work: Callable[[Item], Result], item: Item
) -> Result | CapsightError:
    try:
        become_worker(shared)
        with explained_os_error():
            return work(item)
    except CapsightError as error:
        return error  # Raised, it would arrive inside a traceback.
