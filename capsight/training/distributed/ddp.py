"""Distributed data parallel training, and batch norm across ranks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from capsight.config.schema import TrainConfig
from capsight.models.backbones.base import Backbone
from capsight.models.swapping import in_training
from capsight.training.distributed.world import World

_BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


@contextmanager
def replicated(network: nn.Module, config: TrainConfig, world: World) -> Iterator[nn.Module]:
    """What to call in its place. The network keeps its modules, and so its parameters' names."""
    if world.world_size == 1:
        yield network
        return
    with ExitStack() as stack:
        for module in network.modules() if config.sync_batch_norm else ():
            if isinstance(module, _BatchNorm) and module.training:
                stack.enter_context(in_training(module, partial(_synchronized_norm, module)))
        is_on_gpu = next(network.parameters()).is_cuda
        is_exact = config.deterministic or not is_on_gpu
        has_unused = any(
            isinstance(m, Backbone) and m.has_unused_weights for m in network.modules()
        )
        with warnings.catch_warnings():
            # Its successor, `forward_sync_buffers`, is not in the oldest supported torch.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
            replica = DistributedDataParallel(
                network,
                # Training never reads batch norm's averages. `broadcast` shares them for a check.
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                # This also keeps DDP from regrouping the gradients after a first step, which would
                # make a resumed run add in another order.
                find_unused_parameters=is_exact or has_unused,
            )
        yield replica


@torch.no_grad()
def broadcast(source: int, tensors: Sequence[Tensor]) -> None:
    """Every rank takes that rank's values."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1) for tensor in alike])
        distributed.broadcast(flat, source)
        for tensor, part in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
            tensor.copy_(part.view(tensor.shape))


class _SumOfRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: Tensor) -> Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _SumOfRanks.apply(*gradients)


def _synchronized_norm(norm: _BatchNorm, inputs: Tensor) -> Tensor:
    """torch's SyncBatchNorm refuses the CPU, and drops the activation that timm puts in a norm."""
    values, across = inputs.float(), [0, *range(2, inputs.dim())]
    variance, mean = (moment.double() for moment in torch.var_mean(values, across, correction=0))
    local_count = values.numel() // values.shape[1]
    sums = local_count * torch.stack([torch.ones_like(mean), mean, variance + mean**2])
    count, total, squares = _SumOfRanks.apply(sums)
    mean = total / count
    variance = (squares / count - mean**2).clamp(min=0)
    if norm.running_mean is not None and norm.running_var is not None:
        assert norm.num_batches_tracked is not None
        with torch.no_grad():
            seen = norm.num_batches_tracked.add_(1)
            momentum = 1 / seen if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.float(), momentum)
            norm.running_var.lerp_((variance * count / (count - 1)).float(), momentum)
    shape = (-1, *[1] * (inputs.dim() - 2))
    outputs = (values - mean.float().view(shape)) * (variance + norm.eps).rsqrt().float().view(
        shape
    )
    if norm.affine:
        outputs = torch.addcmul(norm.bias.view(shape), outputs, norm.weight.view(shape))
    outputs = outputs.to(inputs.dtype)
    for afterwards in norm.children():
        outputs = afterwards(outputs)
    return outputs
