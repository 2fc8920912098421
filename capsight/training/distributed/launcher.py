"""Runs one piece of work on several ranks of this machine, and tells how it ended."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from capsight.config.sections.runtime import RuntimeConfig
from capsight.errors import MAY_PASS, CapsightError, Paused, explained_os_error
from capsight.models.hardware import choose_hardware
from capsight.training.distributed.world import joined, require_gpus
from capsight.training.faults import TRAINING_MEMORY, RankLostError, explained_faults
from capsight.training.loading.data_loader import end_stray_workers
from capsight.utils.files import read_json, write_json
from capsight.utils.interrupts import as_soon_as, interrupt_once, uninterrupted
from capsight.utils.parallel import usable_cores
from capsight.utils.terminal import Report, report

Work = Callable[[Report], None]
"""It finds its place with `current_rank`."""

_SECONDS_AFTER_A_FAULT = 5
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}


def local_ranks(runtime: RuntimeConfig) -> int:
    on_gpus = choose_hardware(runtime.device).device.type == "cuda"
    if runtime.devices == "all":
        return torch.cuda.device_count() if on_gpus else 1
    if on_gpus:
        require_gpus(runtime.devices)
    return runtime.devices


def attempt(work: Callable[[], None], outcome: Path) -> bool:
    """Whether it went well. If not, the file says why, for `raise_the_cause`."""
    try:
        with explained_faults(TRAINING_MEMORY), explained_os_error():
            work()
    except (CapsightError, KeyboardInterrupt) as error:
        kinds = (KeyboardInterrupt, Paused, RankLostError, CapsightError)
        kind = next(kind.__name__ for kind in kinds if isinstance(error, kind))
        write_json(outcome, {"kind": kind, "message": str(error)})
        return False
    return True


def raise_the_cause(outcomes: Path) -> None:
    """The first rank's, leaving out those that only saw another one go."""
    for path in sorted(outcomes.glob("*.json"), key=lambda path: int(path.stem)):
        outcome = read_json(path)
        if outcome["kind"] == "KeyboardInterrupt":
            raise KeyboardInterrupt
        if outcome["kind"] != "RankLostError":
            raise (Paused if outcome["kind"] == "Paused" else CapsightError)(outcome["message"])


def run_locally(work: Work, runtime: RuntimeConfig, ranks: int) -> None:
    """Not through torchrun, which answers every fault with a traceback."""
    with tempfile.TemporaryDirectory() as scratch, uninterrupted() as signals:
        (Path(scratch) / "work").write_bytes(pickle.dumps((work, runtime)))
        defaults = ON_LOOPBACK | {"TORCH_CPP_LOG_LEVEL": "ERROR"}
        defaults |= {"OMP_NUM_THREADS": str(max(1, usable_cores() // ranks))}
        sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
        children = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, scratch, str(os.getpid())],
                env=defaults | os.environ | sizes | {"RANK": str(n), "LOCAL_RANK": str(n)},
                stdin=subprocess.DEVNULL,
                # Signals are passed on from here; a terminal's own could land in an import.
                start_new_session=True,
            )
            for n in range(ranks)
        ]
        codes = _watch(children, signals)
        if signals:
            return
        raise_the_cause(Path(scratch))
        for number, code in enumerate(codes):
            if code and code < 0:
                raise CapsightError(
                    f"Rank {number} was ended by {signal.Signals(-code).name}. Run the same "
                    f"command again to go on. {MAY_PASS} If memory ran out: {TRAINING_MEMORY}"
                )
        if any(Path(scratch).glob("*.json")):
            raise RankLostError
        if any(codes):
            raise CapsightError("A rank failed. Its own message is above.")


def _watch(children: list[subprocess.Popen[bytes]], signals: list[int]) -> list[int | None]:
    """How each ended by itself. Soon after one fails, the rest are killed: they may be hanging."""
    are_told, deadline = False, float("inf")
    try:
        while None in (codes := [child.poll() for child in children]):
            if signals and not are_told:
                are_told = True
                for child in children:
                    child.terminate()
            if any(codes):
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAULT)
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return codes
    finally:
        for child in children:
            child.kill()
            child.wait()


def _be_a_rank(scratch: Path, parent: int) -> None:
    as_soon_as(lambda: os.getppid() != parent, lambda: os._exit(1))
    work, runtime = pickle.loads((scratch / "work").read_bytes())

    def in_the_group() -> None:
        interrupt_once()
        with joined(runtime, (scratch / "group").as_uri()):
            work(report)

    if not attempt(in_the_group, scratch / f"{os.environ['RANK']}.json"):
        end_stray_workers()
        os._exit(1)  # Python's own exit would wait on the broken group.


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]), int(sys.argv[2]))
