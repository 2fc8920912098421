"""Splits a sequence or a stream into lists of a given length."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

Element = TypeVar("Element")


def batched(elements: Iterable[Element], size: int) -> Iterator[list[Element]]:
    """`itertools.batched`, which Python 3.11 lacks."""
    remaining = iter(elements)
    while batch := list(islice(remaining, size)):
        yield batch
