"""The metrics of the steps since the last report."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import fmean

import torch
from torch import Tensor

from capsight.training.distributed.world import World, all_gather
from capsight.training.faults import DivergedError

StepMetrics = dict[str, float]
NORM = "gradient_norm"


def is_timing(name: str) -> bool:
    """Whether a metric depends on the machine, so that two equal runs differ in it."""
    return "second" in name or name.endswith(("data_wait_share", "mfu"))


class RunningMetrics:
    def __init__(
        self,
        batch_size: int,
        world: World,
        samples_at: Callable[[int], Sequence[str]],
        skips_overflows: bool,
        earlier: Sequence[StepMetrics] = (),
    ) -> None:
        self._batch_size, self._world, self._samples_at = batch_size, world, samples_at
        self._skips_overflows = skips_overflows
        self._settled = list(earlier)
        self._on_device: dict[int, dict[str, Tensor]] = {}
        self._timed_steps, self._opened = 0, time.perf_counter()
        self._waited = self._seconds_at_peak = 0.0

    def add(
        self, step: int, metrics: dict[str, Tensor], waited: float, seconds_at_peak: float
    ) -> None:
        """Records a step, its wait for data, and the time that it would take at peak speed."""
        self._on_device[step] = metrics
        self._timed_steps += 1
        self._waited += waited
        self._seconds_at_peak += seconds_at_peak

    def exclude(self, seconds: float) -> None:
        self._opened += seconds

    def settle(self) -> list[StepMetrics]:
        """Waits for the device and for all ranks. Raises at the first step that is not finite."""
        steps, self._on_device = self._on_device, {}
        rows = [torch.stack([*metrics.values()]) for metrics in steps.values()]
        ranks = all_gather(torch.stack(rows).tolist() if rows else [], self._world)
        for (step, names), *shares in zip(steps.items(), *ranks, strict=True):
            by_name = zip(names, zip(*shares, strict=True), strict=True)
            metrics = {name: parts[0] if name == NORM else sum(parts) for name, parts in by_name}
            if self._skips_overflows and not math.isfinite(metrics[NORM]):
                del metrics[NORM]
            for name, value in metrics.items():
                if not math.isfinite(value):
                    raise DivergedError(f"train/{name}", value, step, self._samples_at(step - 1))
            self._settled.append(metrics)
        return list(self._settled)

    def close(self) -> StepMetrics:
        """Means, and throughput."""
        steps, self._settled = self.settle(), []
        names = dict.fromkeys(name for metrics in steps for name in metrics)
        means = {name: fmean(step[name] for step in steps if name in step) for name in names}
        opened, self._opened = self._opened, time.perf_counter()
        totals = {
            "images_per_second": self._timed_steps * self._batch_size,
            # One late rank holds up all.
            "data_wait_share": max(all_gather(self._waited, self._world)),
        } | ({"mfu": self._seconds_at_peak} if self._seconds_at_peak else {})
        self._timed_steps, self._waited, self._seconds_at_peak = 0, 0.0, 0.0
        return means | {name: total / (self._opened - opened) for name, total in totals.items()}
