"""Runs one piece of work on Ray Train's workers, which restarts them all when one is lost.

They talk to this process through files, since all nodes share the workspace.
"""

import os
import shutil
import uuid
from functools import partial
from pathlib import Path
from typing import Any

from capsight.config.sections.runtime import RuntimeConfig
from capsight.errors import CapsightError, TransientError, error_line
from capsight.ray_cluster import become_worker, connected, named_cluster
from capsight.training.distributed.launcher import (
    ON_LOOPBACK,
    Work,
    rank_errors,
    run_rank,
    until_done,
)
from capsight.utils.parallel import usable_cores
from capsight.utils.process import scoped_environment
from capsight.utils.terminal import report

_LOG = "log.txt"


def run_on_ray(work: Work, runtime: RuntimeConfig, scratch: Path) -> None:
    """The work should stop once `STOP_FILE` is in `scratch`."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    (scratch / _LOG).touch()
    is_local, wanted = not named_cluster(runtime.ray), runtime.devices
    cpus = max(usable_cores(), 1 if wanted == "all" else wanted)
    with (
        scoped_environment(ON_LOOPBACK if is_local else {}),
        connected(runtime.ray, cpus) as ray,
        (scratch / _LOG).open() as log,
    ):
        from ray.train import TrainingFailedError

        def show_log() -> None:
            for line in log.readlines():
                report(line.rstrip("\n"))

        loop = partial(_run_as_rank, work, runtime, scratch)
        try:
            until_done(
                _trainer(loop, runtime, ray.cluster_resources(), scratch).fit, scratch, show_log
            )
        except (TrainingFailedError, ray.exceptions.RayError) as error:
            cause = error_line(error, -1)
            raise _final_error(scratch) or TransientError(
                f"Ray gave up after {runtime.ray.restarts} restarts ({cause}). Run the same "
                "command again to go on, or raise runtime.ray.restarts."
            ) from error
    if final := _final_error(scratch):
        raise final


def _trainer(loop: Any, runtime: RuntimeConfig, resources: dict[str, float], scratch: Path) -> Any:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.backend import Backend
    from ray.train.torch import TorchConfig, TorchTrainer

    # The ranks meet through a file: torch's own meeting place listens on every interface.
    backend = type("SharedGpus", (Backend,), {"share_cuda_visible_devices": True})
    without_group = type("WithoutGroup", (TorchConfig,), {"backend_cls": backend})

    gpus, cores = int(resources.get("GPU", 0)), int(resources.get("CPU", 0))
    on_gpus = runtime.device == "cuda" or (runtime.device == "auto" and gpus > 0)
    workers = (gpus if on_gpus and gpus else 1) if runtime.devices == "all" else runtime.devices
    if workers > (gpus if on_gpus else cores):
        raise CapsightError(
            f"runtime.devices asks for {workers} workers, and Ray has {gpus} GPUs and {cores} "
            "cores. Lower it, or add nodes."
        )
    return TorchTrainer(
        lambda: loop(),  # Ray counts its parameters, and takes one for a config.
        torch_config=without_group(),
        scaling_config=ScalingConfig(num_workers=workers, use_gpu=on_gpus),
        run_config=RunConfig(
            name="train",
            storage_path=str(scratch),
            failure_config=FailureConfig(max_failures=runtime.ray.restarts),
        ),
    )


def _run_as_rank(work: Work, runtime: RuntimeConfig, scratch: Path) -> None:
    from ray.train import get_context
    from ray.train.collective import broadcast_from_rank_zero

    become_worker(scratch)
    if _final_error(scratch):
        return

    def log(message: str) -> None:
        with (scratch / _LOG).open("a") as file:
            print(message, file=file)

    context, meeting = get_context(), scratch / broadcast_from_rank_zero(uuid.uuid4().hex)
    os.environ.update(
        RANK=str(context.get_world_rank()),
        WORLD_SIZE=str(context.get_world_size()),
        LOCAL_RANK=str(context.get_local_rank()),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
    )

    try:
        run_rank(work, runtime, meeting, log)
    except TransientError as error:
        raise RuntimeError(str(error)) from error  # So that Ray restarts the ranks.
    except (CapsightError, KeyboardInterrupt):
        return


def _final_error(scratch: Path) -> BaseException | None:
    """A diverged loss, or a request to stop, is no reason to restart."""
    return next((e for e in rank_errors(scratch) if not isinstance(e, TransientError)), None)
