"""This process's place among those that share a job."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as distributed

from capsight.config.runtime import RuntimeConfig
from capsight.errors import CapsightError
from capsight.models.hardware import choose_hardware

Value = TypeVar("Value")


class Rank(NamedTuple):
    number: int = 0
    of: int = 1

    def share(self, count: int) -> range:
        """Its part of `range(count)`. Nothing is padded, so a part may be empty."""
        return range(count * self.number // self.of, count * (self.number + 1) // self.of)


ALONE = Rank()


def current_rank() -> Rank:
    if distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    return ALONE


def from_all_ranks(value: Value, rank: Rank) -> list[Value]:
    """Each rank's value, in their order. All of them must call this."""
    if rank.of == 1:
        return [value]
    values = [value] * rank.of
    distributed.all_gather_object(values, value)
    return values


def to_the_first_rank(value: Value, rank: Rank) -> list[Value]:
    """As `from_all_ranks`, but empty on the others."""
    if rank.of == 1:
        return [value]
    values = [] if rank.number else [value] * rank.of
    distributed.gather_object(value, values or None)
    return values


def summed(counts: Sequence[int], rank: Rank) -> list[int]:
    """Between the hosts, so that no GPU is waited for."""
    if rank.of == 1:
        return list(counts)
    totals = torch.tensor(counts, dtype=torch.long)
    distributed.all_reduce(totals)
    return totals.tolist()


def is_launched() -> bool:
    """By torchrun, or anything else that names a rank as it does."""
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def ranks_on_this_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def joined(runtime: RuntimeConfig, meeting_place: str = "env://") -> Iterator[Rank]:
    """Be the rank that the environment names."""
    on_gpus = choose_hardware(runtime.device).device.type == "cuda"
    if on_gpus:
        require_gpus(ranks_on_this_host())
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpus else "gloo",
        meeting_place,
        timedelta(minutes=runtime.rank_timeout_minutes),
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["RANK"]),
    )
    yield current_rank()
    # Not after a fault, when it might wait for a rank that is gone.
    distributed.destroy_process_group()


def require_gpus(count: int) -> None:
    if count > (seen := torch.cuda.device_count()):
        raise CapsightError(
            f"{count} ranks on this host need a GPU each, and torch sees {seen}. "
            "Lower runtime.devices, or torchrun's --nproc-per-node."
        )
