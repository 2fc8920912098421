"""Finds the largest micro-batch that fits a GPU, by training a copy for two steps."""

import copy
import gc
import math
from dataclasses import replace

import torch

from capsight.config.schema import Config
from capsight.data.sampler import ExampleStream
from capsight.inference.bundle import Bundle
from capsight.models.hardware import Hardware
from capsight.training.faults import OutOfMemoryError
from capsight.training.loading.frozen_features import Frozen
from capsight.training.trainer import Job, train

_SPARE_SHARE = 0.1
"""The share of memory kept free for longer captions than the trial's, NCCL and fragmentation."""


def largest_micro_batch(
    bundle: Bundle,
    stream: ExampleStream,
    frozen: Frozen,
    config: Config,
    hardware: Hardware,
    ranks: int,
) -> int:
    """A rank's whole share of the batch, or a half, a quarter and so on."""
    size, device = math.ceil(config.train.batch_size / ranks), hardware.device
    at_full_size = copy.copy(stream)
    at_full_size.config = stream.config.model_copy(update={"start_resolution": None})
    runtime = config.runtime.model_copy(update={"workers": 0})
    bundle.network.cpu()  # Or the GPU would hold it beside its copy.

    def fits(size: int) -> bool:
        sizes = {"batch_size": size, "micro_batch_size": size, "steps": 2, "epochs": None}
        settings = config.train.model_copy(update=sizes | {"compile": False, "cuda_graphs": False})
        trial = replace(bundle, network=copy.deepcopy(bundle.network), optimizer_state=None)
        job = Job.of(trial, at_full_size, settings, config.optimizer, frozen=frozen)
        try:
            train(job, runtime, hardware, ())
        except OutOfMemoryError:
            if size <= 2:
                raise
            return False
        return True

    spare = int(_SPARE_SHARE * torch.cuda.get_device_properties(device).total_memory)
    held = torch.empty(spare, dtype=torch.uint8, device=device)
    while not fits(size):
        size = math.ceil(size / 2)
        gc.collect()
    del held
    gc.collect()
    torch.cuda.empty_cache()
    return size
