"""One optimiser update, with gradient accumulation over its micro-batches."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from capsight.models.hardware import Hardware, to_device
from capsight.models.objective import CachedGradients, WholeBatchObjective
from capsight.models.weights import on_host
from capsight.training.distributed.world import SINGLE_PROCESS, World, all_gather, all_reduce_sum
from capsight.training.execution import buffers_kept
from capsight.training.optim.optimizer import Optimizer
from capsight.training.running_metrics import NORM

MicroBatches = Sequence[tuple[Any, Any]]
"""Inputs and targets, on the device."""


def training_step(
    network: nn.Module,
    optimizer: Optimizer,
    micro_batches: MicroBatches,
    hardware: Hardware,
    seed: int = 0,
    world: World = SINGLE_PROCESS,
) -> dict[str, Tensor]:
    """This rank's metrics stay on the device, so that the host need not wait."""

    def seed_dropout(number: int) -> None:
        """Seeds dropout by step and micro-batch, so that there is no random state to save."""
        address = (seed, optimizer.updates_done, world.rank * count + number)
        dropout_seed = int(np.random.SeedSequence(address).generate_state(1)[0])
        torch.default_generator.manual_seed(dropout_seed)
        if hardware.device.type == "cuda":
            torch.cuda.manual_seed(dropout_seed)

    (terms,) = all_reduce_sum([sum(targets.terms for _, targets in micro_batches)], world)
    terms, losses, count = max(1, terms), dict[str, Tensor](), len(micro_batches)
    is_ddp = isinstance(network, DistributedDataParallel)
    module: Any = network.module if is_ddp else network
    if isinstance(getattr(module, "objective", None), WholeBatchObjective) and (
        is_ddp or count > 1
    ):
        micro_batches = _cache_gradients(
            module, micro_batches, terms, hardware, world, seed_dropout
        )
    for number, (inputs, targets) in enumerate(micro_batches, start=1):
        seed_dropout(number)
        with network.no_sync() if is_ddp and number < count else nullcontext():  # type: ignore[operator]
            with hardware.autocast():
                sums = network(inputs, targets)
            loss = torch.stack(list(sums.values())).sum() / terms
            optimizer.backward(loss * world.world_size)  # DDP takes the mean of the ranks.
        parts = {"loss": loss} | {f"loss_{name}": value / terms for name, value in sums.items()}
        losses = {name: losses.get(name, 0) + value.detach() for name, value in parts.items()}
    return losses | {NORM: optimizer.update()}


def _cache_gradients(
    network: Any,
    micro_batches: MicroBatches,
    terms: int,
    hardware: Hardware,
    world: World,
    seed_dropout: Callable[[int], None],
) -> MicroBatches:
    """GradCache (Gao et al., 2021): a first pass finds the loss's gradient by each row."""
    objective = network.objective

    def detached_rows(number: int, inputs: Any, targets: Any) -> dict[str, Tensor]:
        """A function, so that one micro-batch's graph is freed before the next is built."""
        seed_dropout(number)
        # With gradients on, so that it takes the same kernels as the second pass.
        with buffers_kept(network), hardware.autocast():
            rows = objective.embeddings(network, network.features(inputs), targets)
        return {name: values.detach() for name, values in rows.items()}

    rank_rows = [
        detached_rows(number, *batch) for number, batch in enumerate(micro_batches, start=1)
    ]
    parts = rank_rows
    if world.world_size > 1:
        # Through the host, since the ranks' rows differ in number.
        ranks = all_gather([on_host(part, copy=False) for part in rank_rows], world)
        parts = to_device([part for rank in ranks for part in rank], hardware.device)
    mine = parts[world.rank * len(rank_rows) :][: len(rank_rows)]
    leaves = [
        {k: v.requires_grad_() for k, v in part.items() if v.is_floating_point()} for part in mine
    ]
    with hardware.autocast():
        losses = objective.batch_loss({k: torch.cat([part[k] for part in parts]) for k in parts[0]})
    (terms * torch.stack([*losses.values()]).sum()).backward()
    values = {name: loss.detach() for name, loss in losses.items()}
    gradients = [{k: v.grad for k, v in part.items() if v.grad is not None} for part in leaves]
    return [
        (inputs, CachedGradients(targets, targets.terms, values, gradient))
        for (inputs, targets), gradient in zip(micro_batches, gradients, strict=True)
    ]
