"""A run's share of the machine. It follows from settings, never from what else is running."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from capsight.config.sections.runtime import RuntimeConfig
from capsight.ray_cluster import named_cluster
from capsight.utils.files import user_cache
from capsight.utils.locks import LockHeldError, locked, waiting_for
from capsight.utils.parallel import CORES, usable_cores
from capsight.utils.terminal import Report

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible_gpus() -> list[str]:
    """Lists the GPUs without starting CUDA, which would fix the choice."""
    if _VISIBLE in os.environ:
        return [
            part
            for part in os.environ[_VISIBLE].replace(" ", "").split(",")
            if part not in ("", "-1")
        ]
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        pynvml.nvmlShutdown()
        return list(map(str, range(count)))
    return []


def usual_jobs() -> int:
    return len(visible_gpus()) or min(2, usable_cores())


def _gpus_wanted(runtime: RuntimeConfig) -> int:
    """The GPUs to reserve: none on a cluster, where Ray hands them out."""
    if runtime.device == "cpu" or (runtime.ray.enabled and named_cluster(runtime.ray)):
        return 0
    count = len(visible_gpus())
    return count if runtime.devices == "all" else min(count, runtime.devices)


def core_share(runtime: RuntimeConfig, jobs: int) -> dict[str, str]:
    """The environment of one of so many runs. The user's own number of threads outranks it."""
    if jobs == 1:
        return {}
    gpus, usable = _gpus_wanted(runtime), usable_cores()
    cores = min(usable, max(1, usable * max(1, gpus) // jobs))
    ranks = gpus or (1 if runtime.devices == "all" else runtime.devices)
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // ranks))
    return {CORES: str(cores), "OMP_NUM_THREADS": threads}


@contextmanager
def reserved_gpus(runtime: RuntimeConfig, report: Report) -> Iterator[dict[str, str]]:
    """Waits for GPUs that none of this user's other runs has, and gives the environment."""
    if not (wanted := _gpus_wanted(runtime)):
        yield {}
        return
    folder, taken = user_cache() / "gpus" / socket.gethostname(), list[str]()
    with ExitStack() as stack:
        # One run gathers at a time, or two could each hold half of what they need.
        with waiting_for(folder / "queue", report, "a free GPU"):
            has_said = False
            while True:
                for gpu in visible_gpus():
                    if gpu not in taken and len(taken) < wanted:
                        with suppress(LockHeldError):
                            stack.enter_context(locked(folder / gpu.replace("/", "-"), seconds=0))
                            taken.append(gpu)
                if len(taken) == wanted:
                    break
                if not has_said:
                    report("Waiting for a free GPU.")
                has_said = True
                time.sleep(0.5)
        yield {_VISIBLE: ",".join(taken)}
