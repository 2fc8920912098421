"""This process's rank, the world size, and collectives on Python values."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as distributed

from capsight.config.sections.runtime import RuntimeConfig
from capsight.errors import CapsightError
from capsight.models.hardware import choose_hardware

Value = TypeVar("Value")
_NO_LIMIT = timedelta(days=30)
_patient_group: Any = None


class World(NamedTuple):
    rank: int = 0
    world_size: int = 1

    def share(self, count: int) -> range:
        """This rank's part of `range(count)`. Nothing is padded, so a part may be empty."""
        return range(
            count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size
        )


SINGLE_PROCESS = World()


def current_world() -> World:
    if distributed.is_available() and distributed.is_initialized():
        return World(distributed.get_rank(), distributed.get_world_size())
    return SINGLE_PROCESS


def all_gather(value: Value, world: World) -> list[Value]:
    """Each rank's value, in their order. All of them must call this."""
    if world.world_size == 1:
        return [value]
    values = [value] * world.world_size
    distributed.all_gather_object(values, value)
    return values


def from_first_rank(value: Value, world: World) -> Value:
    """The first rank's value, however long that takes. Only a rank that dies ends the wait."""
    if world.world_size == 1:
        return value
    values = [value]
    distributed.broadcast_object_list(values, 0, _patient_group)
    return values[0]


def wait_for_all(world: World) -> None:
    """A barrier without a time limit. Only a rank that dies ends the wait."""
    if world.world_size > 1:
        distributed.all_reduce(torch.zeros(1), group=_patient_group)


def gather(value: Value, world: World) -> list[Value]:
    """Like `all_gather`, but only the first rank gets the values."""
    if world.world_size == 1:
        return [value]
    values = [] if world.rank else [value] * world.world_size
    distributed.gather_object(value, values or None)
    return values


def all_reduce_sum(counts: Sequence[int], world: World) -> list[int]:
    """Sums between the hosts, so that no GPU is waited for."""
    if world.world_size == 1:
        return list(counts)
    totals = torch.tensor(counts, dtype=torch.long)
    distributed.all_reduce(totals)
    return totals.tolist()


def is_launched() -> bool:
    """Whether torchrun, or a launcher with the same variables, started this process."""
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def ranks_on_this_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def joined(runtime: RuntimeConfig, init_method: str = "env://") -> Iterator[World]:
    """Be the rank that the environment names."""
    global _patient_group
    on_gpus = choose_hardware(runtime.device).device.type == "cuda"
    if on_gpus:
        require_gpus(ranks_on_this_host())
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpus else "gloo",
        init_method,
        timedelta(minutes=runtime.rank_timeout_minutes),
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["RANK"]),
    )
    _patient_group = distributed.new_group(timeout=_NO_LIMIT, backend="gloo")
    yield current_world()
    _patient_group = None
    # Not after a fault, when it might wait for a rank that is gone.
    distributed.destroy_process_group()


def require_gpus(count: int) -> None:
    if count > (seen := torch.cuda.device_count()):
        raise CapsightError(
            f"{count} ranks on this host need a GPU each, and torch sees {seen}. "
            "Lower runtime.devices, or torchrun's --nproc-per-node."
        )
