"""What goes wrong in the middle of a run, said so that its user can put it right."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from capsight.errors import CapsightError, ResourceError, TransientError, printable
from capsight.utils.outcomes import RankLostError

_SAMPLES_SHOWN = 8
# torch raises a plain RuntimeError for all of these. They get their types here, and only here.
_NO_MEMORY = re.compile(r"can't allocate memory|bad_alloc|out of memory|ALLOC_FAILED")
_NO_SHARED_MEMORY = re.compile(r"shared memory|</torch_|Bus error")
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid|Pin memory thread exited")
_LOST_RANK = re.compile(
    r"connection (closed|reset)|broken pipe|time(d )?out|ncclRemoteError|was aborted", re.IGNORECASE
)
_OF_THE_GROUP = re.compile(r"gloo|nccl|Connection (closed|reset) by", re.IGNORECASE)
_NOT_DETERMINISTIC = re.compile(r"(\S+) does not have a deterministic implementation")

TRAINING_MEMORY = (
    "Lower train.micro_batch_size, which leaves the batch as it is, or set train.recompute to "
    "true (activation checkpointing). On several devices, runtime.shard_optimizer helps too."
)


class DivergedError(CapsightError):
    def __init__(self, name: str, value: float, step: int, samples: Sequence[str] = ()) -> None:
        self.samples = [printable(sample) for sample in samples]
        more = len(samples) - _SAMPLES_SHOWN
        shown = ", ".join(self.samples[:_SAMPLES_SHOWN]) + (f" and {more} more" * (more > 0))
        batch = f", whose batch holds {shown}" if samples else ""
        self.finding = f"Training diverged: {name} is {value} at step {step}{batch}."
        super().__init__(
            f"{self.finding} Lower optimizer.lr and optimizer.backbone_lr, "
            "or lengthen optimizer.schedule.warmup_steps."
        )


class OutOfMemoryError(ResourceError):
    def __init__(self, remedy: str) -> None:
        self.remedy = remedy
        super().__init__(f"Out of memory. {remedy}")


class SharedMemoryError(ResourceError):
    def __init__(self) -> None:
        super().__init__(
            "The loader's workers ran out of shared memory. Lower runtime.workers, or enlarge "
            "/dev/shm (in Docker, with --shm-size)."
        )


class WorkerLostError(TransientError):
    def __init__(self) -> None:
        super().__init__(
            "A loader worker died, perhaps killed for lack of memory. Run the same command "
            "again; if it recurs, lower runtime.workers."
        )


@contextmanager
def explained_faults(memory_remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        said = str(error)
        if _NO_SHARED_MEMORY.search(said):
            raise SharedMemoryError from error
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or _NO_MEMORY.search(said):
            raise OutOfMemoryError(memory_remedy) from error
        if _DEAD_WORKER.search(said):
            raise WorkerLostError from error
        if operator := _NOT_DETERMINISTIC.search(said):
            raise CapsightError(
                f"train.deterministic is set, but this model uses {operator[1]}, for which torch "
                "has no deterministic kernel. Turn it off, or choose another backbone."
            ) from error
        if isinstance(error, torch.distributed.DistError) or _OF_THE_GROUP.search(said):
            raise _group_error(said) from error
        raise


def _group_error(said: str) -> CapsightError:
    """Explains a process group's error. Only a lost rank is worth a retry."""
    if _LOST_RANK.search(said):
        return RankLostError(
            "The ranks lost their connection: one died, was silent for "
            "runtime.rank_timeout_minutes, or cannot be reached. Run the same command again to "
            f"resume. torch said: {said}"
        )
    return CapsightError(
        f"The ranks cannot communicate. torch said: {said}\nCheck that GLOO_SOCKET_IFNAME and "
        "NCCL_SOCKET_IFNAME, if set, name a network interface. NCCL_DEBUG=INFO shows more."
    )
