"""Each thing that a run needs, set against what this machine has."""

import os
import shutil
import socket
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import psutil
import torch

from capsight.config.schema import Config
from capsight.config.sections.runtime import RayConfig
from capsight.errors import CapsightError
from capsight.models.hardware import Hardware, choose_hardware
from capsight.pipeline import checks
from capsight.pipeline.dvc.locks import RWLOCK, has_stale_lock
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.run_state import all_states
from capsight.ray_cluster import named_cluster
from capsight.tracking.address import StoreAddress
from capsight.training.checkpoints import newest_first, step_of
from capsight.training.distributed.launcher import local_ranks
from capsight.training.faults import TRAINING_MEMORY
from capsight.utils.extras import install_command
from capsight.utils.parallel import usable_cores
from capsight.utils.secrets import without_credentials
from capsight.utils.terminal import as_clock, as_size
from capsight.workspace.doctor.estimate import Estimate, estimate
from capsight.workspace.doctor.weights import Weights, needed_weights
from capsight.workspace.servers.local import is_listening

_SHARED_MEMORY = Path("/dev/shm")
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Check(NamedTuple):
    name: str
    status: Literal["ok", "warning", "error"]
    detail: str


def examine(paths: WorkspacePaths | None, config: Config) -> tuple[list[Check], Estimate | None]:
    """Runs the checks. With no workspace there is no run to estimate."""
    findings, needs = [], None
    try:
        hardware = choose_hardware(config.runtime.device, config.train.precision)
        ranks = 1 if config.runtime.ray.enabled else local_ranks(config.runtime)
        findings += [_devices(hardware, ranks), _precision(hardware)]
        if paths:
            checks.check_source(paths.root, config)
            checks.check_training_and_evaluation(paths.root, config)
            weights = needed_weights(config, paths.root)
            findings += map(_weights, weights)
            if not any(weight.error for weight in weights):
                download = sum(weight.download_bytes for weight in weights)
                needs = estimate(paths, config, hardware, ranks, download)
                findings += [*_features(needs, config), _time(needs, config)]
    except CapsightError as error:
        findings.append(Check("run" if findings else "devices", "error", str(error)))
    findings += [
        *_room(paths.root if paths else Path(), needs),
        *_servers(paths),
        *_ray(config.runtime.ray),
    ]
    return findings + (list(_leftovers(paths)) if paths else []), needs


def _devices(hardware: Hardware, ranks: int) -> Check:
    gpus = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    found = f"{usable_cores()} cores and {', '.join(gpus) or 'no GPU'}"
    if not gpus and shutil.which("nvidia-smi"):
        remedy = "There is an NVIDIA driver, so check that torch is a CUDA build that suits it."
        return Check("devices", "warning", f"{found}. {remedy}")
    if len(gpus) > (ranks if hardware.device.type == "cuda" else 0):
        return Check("devices", "warning", f"{found}; some are idle. Set runtime.devices to all.")
    return Check("devices", "ok", f"{found}; {ranks} {'rank' if ranks == 1 else 'ranks'}")


def _precision(hardware: Hardware) -> Check:
    native = choose_hardware(hardware.device.type).precision
    on_gpu = hardware.device.type == "cuda"
    if hardware.precision in ("fp32", native) or (on_gpu and native == "bf16"):
        return Check("precision", "ok", hardware.precision)
    remedy = f"Set train.precision to auto, which gives {native}."
    return Check("precision", "warning", f"{hardware.precision} is emulated here. {remedy}")


def _weights(weights: Weights) -> Check:
    if weights.error:
        return Check("weights", "error", weights.error)
    if weights.is_at_hand:
        return Check("weights", "ok", f"{weights.name} is downloaded already")
    size = f" {as_size(weights.download_bytes)}" if weights.download_bytes else " it"
    return Check(
        "weights", "warning", f"{weights.name} is not downloaded yet: the run will download{size}"
    )


def _features(needs: Estimate, config: Config) -> Iterator[Check]:
    detail = (
        f"one pass of about {as_clock(needs.feature_seconds)} "
        f"fills {as_size(needs.cache_bytes)} of cache"
    )
    detail += "".join(f", the {tower} in {found}" for tower, found in needs.precisions.items())
    if needs.cache_bytes > config.runtime.feature_cache_gb * 1e9:
        remedy = "That is over runtime.feature_cache_gb, so each epoch would repeat it. Raise that."
        yield Check("features", "warning", f"{detail}. {remedy}")
    elif needs.cache_bytes:
        yield Check("features", "ok", f"{detail}, unless an earlier run has")


def _time(needs: Estimate, config: Config) -> Check:
    detail = (
        f"{as_clock(needs.least_seconds)} to {as_clock(needs.most_seconds)} for "
        f"{'the feature pass and ' * bool(needs.cache_bytes)}{needs.steps:,} steps at about "
        f"{needs.images_per_second:,.1f} images/s, validation aside"
    )
    if config.runtime.ray.enabled:
        detail += ", on one device of this machine"
    if needs.waits_for_the_loader:
        remedy = "The loader is the limit: raise runtime.workers, or set data.shrink_to."
        return Check("time", "warning", f"{detail}. {remedy}")
    return Check("time", "ok", detail)


def _room(folder: Path, needs: Estimate | None) -> Iterator[Check]:
    def against(name: str, free: int, needed: int | None, remedy: str) -> Check:
        detail = f"{as_size(free)} free" + (f"; the run needs {as_size(needed)}" if needed else "")
        if needed and needed > free:
            return Check(name, "error", f"{detail}. {remedy}")
        return Check(name, "ok", detail)

    memory = psutil.virtual_memory().available
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    yield against("memory", memory, needs and needs.memory_bytes, TRAINING_MEMORY)
    if needs and needs.gpu_memory_bytes:
        free, _ = torch.cuda.mem_get_info()
        yield against("GPU memory", free, needs.gpu_memory_bytes, TRAINING_MEMORY)
    if _SHARED_MEMORY.is_dir():
        remedy = "Lower runtime.workers, or enlarge /dev/shm (in Docker, with --shm-size)."
        free = shutil.disk_usage(_SHARED_MEMORY).free
        yield against("shared memory", free, needs and needs.shared_memory_bytes, remedy)
    remedy = "Free some, lower runtime.resume.keep, or raise train.checkpoint_every."
    yield against("disk", shutil.disk_usage(folder).free, needs and needs.disk_bytes, remedy)


def _servers(paths: WorkspacePaths | None) -> Iterator[Check]:
    variables = {"MLflow": "MLFLOW_TRACKING_URI", "Prefect": "PREFECT_API_URL"}
    try:
        StoreAddress(paths.home if paths else None).check(thoroughly=True)
    except CapsightError as error:
        del variables["MLflow"]
        yield Check("MLflow", "error", str(error))
    for name, variable in variables.items():
        address = os.environ.get(variable, "")
        shown = without_credentials(address)
        if not address.startswith(("http://", "https://")):
            yield Check(
                name, "ok", f"{shown} is no server, and was not tried" if shown else "embedded"
            )
        elif is_listening(address.rstrip("/")):
            yield Check(name, "ok", f"{shown} answers")
        else:
            remedy = f"Start that server, or unset {variable}."
            yield Check(name, "error", f"nothing answers at {shown}. {remedy}")


def _ray(config: RayConfig) -> Iterator[Check]:
    if not config.enabled:
        return
    address = named_cluster(config)
    if find_spec("ray") is None:
        yield Check("Ray", "error", f"it is not installed. Run {install_command('ray')}.")
    elif address in (None, "auto", "local"):
        yield Check("Ray", "ok", "installed")
    else:
        try:
            place = urlsplit(f"//{address}")
            socket.create_connection((place.hostname, place.port or 6379), timeout=10).close()
            yield Check("Ray", "ok", f"{address} answers")
        except (OSError, ValueError):
            yield Check("Ray", "error", f"nothing answers at {address}. Check runtime.ray.address.")


def _leftovers(paths: WorkspacePaths) -> Iterator[Check]:
    if has_stale_lock(paths.root):
        remedy = "`capsight run` removes it; before `dvc repro`, delete it."
        yield Check("DVC", "warning", f"a crash has left {RWLOCK}. {remedy}")
    for state in all_states(paths):
        for checkpoint in newest_first(state.checkpoints)[:1]:
            size = sum(path.stat().st_size for path in state.folder.rglob("*") if path.is_file())
            place = f"{state.folder.relative_to(paths.root)} ({as_size(size)})"
            yield Check("unfinished run", "ok", f"at step {step_of(checkpoint):,}, in {place}")
