"""This process's place among those that share a job."""

from typing import NamedTuple, TypeVar

import torch.distributed as distributed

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
