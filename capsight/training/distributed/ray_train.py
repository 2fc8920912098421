"""Runs one piece of work on Ray Train's workers, which restarts them all when one is lost.

They talk to this process through files, since all nodes share the workspace.
"""

import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

from capsight.config.sections.runtime import RuntimeConfig
from capsight.errors import MAY_PASS, CapsightError
from capsight.ray_cluster import connected, enter_workspace, named_cluster
from capsight.training.distributed.launcher import ON_LOOPBACK, Work, attempt, raise_the_cause
from capsight.training.distributed.world import joined
from capsight.utils.files import read_json
from capsight.utils.interrupts import uninterrupted
from capsight.utils.parallel import usable_cores
from capsight.utils.terminal import report

STOP_FILE = "stop"
_LOG = "log.txt"


def run_on_ray(work: Work, runtime: RuntimeConfig, scratch: Path) -> None:
    """The work should stop once `STOP_FILE` is in `scratch`."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    (scratch / _LOG).touch()
    is_local, wanted = not named_cluster(runtime.ray), runtime.devices
    if is_local:
        os.environ.update(ON_LOOPBACK)
    cpus = max(usable_cores(), 1 if wanted == "all" else wanted)
    with (
        connected(runtime.ray, cpus) as ray,
        uninterrupted() as signals,
        (scratch / _LOG).open() as log,
        ThreadPoolExecutor(1) as thread,
    ):
        from ray.train import TrainingFailedError

        loop = partial(_be_a_worker, work, runtime, os.getcwd(), scratch)
        # In the main thread, Ray would take Ctrl-C for an order to abort.
        fitting = thread.submit(_trainer(loop, runtime, ray.cluster_resources(), scratch).fit)
        is_done = False
        while not is_done:
            is_done = bool(wait([fitting], timeout=0.2).done)
            for line in log.readlines():
                report(line.rstrip("\n"))
            if signals:
                (scratch / STOP_FILE).touch()
        try:
            fitting.result()
        except (TrainingFailedError, ray.exceptions.RayError) as error:
            if not signals:
                cause = str(error).strip().splitlines()[-1]
                raise CapsightError(
                    f"Ray gave up after {runtime.ray.restarts} restarts ({cause}). Run the same "
                    f"command again to go on, or raise runtime.ray.restarts. {MAY_PASS}"
                ) from error
    raise_the_cause(scratch)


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


def _be_a_worker(work: Work, runtime: RuntimeConfig, root: str, scratch: Path) -> None:
    from ray.train import get_context
    from ray.train.collective import broadcast_from_rank_zero

    enter_workspace(root)
    if any(_is_final(outcome) for outcome in scratch.glob("*.json")):
        return

    def log(message: str) -> None:
        with (scratch / _LOG).open("a") as file:
            print(message, file=file)

    own, meeting = get_context(), scratch / broadcast_from_rank_zero(uuid.uuid4().hex)
    os.environ.update(
        RANK=str(own.get_world_rank()),
        WORLD_SIZE=str(own.get_world_size()),
        LOCAL_RANK=str(own.get_local_rank()),
        LOCAL_WORLD_SIZE=str(own.get_local_world_size()),
    )

    def in_the_group() -> None:
        with joined(runtime, meeting.as_uri()):
            work(log)

    outcome = scratch / f"{own.get_world_rank()}.json"
    if not attempt(in_the_group, outcome) and not _is_final(outcome):
        message = read_json(outcome)["message"]
        outcome.unlink()
        raise RuntimeError(message)


def _is_final(outcome: Path) -> bool:
    """A diverged loss, or a request to stop, is no reason to restart."""
    try:
        return MAY_PASS not in read_json(outcome)["message"]
    except CapsightError:
        return False
