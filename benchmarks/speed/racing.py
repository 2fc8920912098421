"""Sides take turns, each in its own process, so that none has another's memory or settings."""

import multiprocessing
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import torch

from capsight.utils.process import claim_process
from capsight.workspace.doctor.timing import peak_host_bytes

Side = Callable[[], Callable[[], int]]
"""Sets itself up, and gives a round of work, which says how many images it did."""


def _serve(side: Side, line: Connection) -> None:
    claim_process()
    work = side()
    while line.recv():
        started = time.perf_counter()
        images = work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        line.send((images / (time.perf_counter() - started), _peak_bytes()))


def _peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return peak_host_bytes()


def race(sides: Mapping[str, Side], rounds: int) -> dict[str, dict[str, Any]]:
    """Images a second in each round, after one that warms up."""
    context, lines, processes = multiprocessing.get_context("spawn"), {}, []
    results: dict[str, dict[str, Any]] = {name: {"rounds": []} for name in sides}
    try:
        for name, side in sides.items():
            lines[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(side, theirs)))
            processes[-1].start()
            theirs.close()
        for number in range(rounds + 1):
            for name in list(sides)[:: -1 if number % 2 else 1]:
                lines[name].send(True)
                rate, results[name]["peak_bytes"] = lines[name].recv()
                results[name]["rounds"] += [rate] * (number > 0)
        for line in lines.values():
            line.send(False)
    finally:
        for process in processes:
            process.join(10)
            process.kill()
    return {name: value | spread(value["rounds"]) for name, value in results.items()}


def spread(values: list[float]) -> dict[str, float]:
    return {"median": median(values), "lowest": min(values), "highest": max(values)}


def ratio(side: dict[str, Any], other: dict[str, Any]) -> dict[str, float]:
    """Round by round, since a machine's speed drifts."""
    return spread([a / b for a, b in zip(side["rounds"], other["rounds"], strict=True)])
