"""A whole run's time, memory and disk space, from timing one micro-batch."""

import math
from functools import partial
from typing import NamedTuple

import psutil

from capsight.config.schema import Config
from capsight.errors import CapsightError
from capsight.models.hardware import Hardware
from capsight.pipeline.paths import WorkspacePaths
from capsight.training.faults import TRAINING_MEMORY, OutOfMemoryError
from capsight.training.loading.batches import count_micro_batches
from capsight.training.loading.data_loader import choose_workers
from capsight.training.optim.schedules import total_steps
from capsight.utils.parallel import WorkerDiedError, in_processes
from capsight.workspace.doctor.timing import run_trial

_BATCHES_AHEAD = 2
_SECONDS_OF_WATCHING, _MOST_BUSY = 0.5, 0.7
_DRIFT = 1.25
"""A few seconds of timing cannot show how a machine's speed changes over a run."""


class Estimate(NamedTuple):
    steps: int
    seconds: float
    """The duration of the feature pass and the steps, without validation or communication."""
    images_per_second: float
    waits_for_the_loader: bool
    memory_bytes: int
    gpu_memory_bytes: int
    shared_memory_bytes: int
    disk_bytes: int
    least_seconds: float
    most_seconds: float
    feature_seconds: float
    cache_bytes: int
    download_bytes: int
    precisions: dict[str, str]


def estimate(
    paths: WorkspacePaths, config: Config, hardware: Hardware, ranks: int, download_bytes: int
) -> Estimate:
    train, on_gpus = config.train, hardware.device.type == "cuda"
    if train.micro_batch_size == "auto":  # Estimated at the default size, with accumulation.
        train = train.model_copy(update={"cuda_graphs": False})
    micro_batches, share = count_micro_batches(train, ranks), math.ceil(train.batch_size / ranks)
    # The share of the cores that others use now, and may have given back by the run.
    busy = 0 if on_gpus else min(_MOST_BUSY, psutil.cpu_percent(_SECONDS_OF_WATCHING) / 100)
    try:
        (trial,) = in_processes(
            partial(run_trial, paths, config), [math.ceil(share / micro_batches)], 1
        )
    except WorkerDiedError as error:
        raise OutOfMemoryError(TRAINING_MEMORY) from error
    if isinstance(trial, CapsightError):
        raise trial

    # Ranks on a CPU share the cores that the trial had to itself.
    computing = (micro_batches * trial.pass_seconds + trial.update_seconds) * (
        1 if on_gpus else ranks
    )
    workers = choose_workers(config.runtime.workers, hardware.device, ranks)
    loading = share * trial.loading_seconds / max(1, workers)
    step_seconds = max(computing, loading) if workers else computing + loading
    images = (trial.images or 0) * train.percentage / 100
    steps = total_steps(train, max(1, round(images)))
    batch_bytes = train.batch_size * 3 * config.images.resolution**2
    versions = steps // train.checkpoint_every if train.checkpoint_every else 0
    # The model lies in the run's state, in DVC's cache and in MLflow's store.
    kept = (config.runtime.resume.keep + 1) * trial.checkpoint_bytes
    seen = round(images) + trial.val_images
    features = trial.frozen.times(seen / (ranks if on_gpus else 1))
    cache_bytes = seen * trial.cache_bytes
    training = trial.step.times(steps * step_seconds / trial.step.usual)
    return Estimate(
        steps,
        features.usual + training.usual,
        train.batch_size / step_seconds,
        loading > computing,
        ranks * trial.host_bytes,
        trial.gpu_bytes,
        workers * _BATCHES_AHEAD * batch_bytes,
        kept + 3 * (1 + versions) * trial.model_bytes + cache_bytes + download_bytes,
        (features.least + training.least) / _DRIFT * (1 - busy),
        (features.most + training.most) * _DRIFT,
        features.usual,
        cache_bytes,
        download_bytes,
        trial.precisions,
    )
