import multiprocessing
import os
import signal
import threading

import pytest
import torch

from capsight.errors import CapsightError
from capsight.training.loading.data_loader import prefetch

CPU = torch.device("cpu")


def new_workers(others):
    return set(multiprocessing.active_children()) - others


def fail(kind):
    raise kind


class FailsOnArrival:
    def __init__(self, kind):
        self.kind = kind

    def __reduce__(self):
        return fail, (self.kind,)


def test_workers_end_with_the_last_item():
    others = set(multiprocessing.active_children())
    assert list(prefetch(str, range(3, 8), 2, CPU)) == ["3", "4", "5", "6", "7"]
    assert not new_workers(others)


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGKILL, "A loader worker died"), (signal.SIGBUS, "out of shared memory")],
)
def test_a_death_between_items_is_reported_at_the_next_and_nowhere_else(number, message):
    others = set(multiprocessing.active_children())
    items = prefetch(str, range(100), 1, CPU)
    next(items)
    (worker,) = new_workers(others)
    os.kill(worker.pid, number)
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    signal.raise_signal(signal.SIGCHLD)
    with pytest.raises(CapsightError, match=message):
        next(items)


@pytest.mark.parametrize("kind", [ConnectionResetError, FileNotFoundError, EOFError])
def test_a_connection_that_breaks_before_the_death_shows_is_a_death_too(kind):
    def build(_):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return FailsOnArrival(kind)

    with pytest.raises(CapsightError, match="A loader worker died"):
        next(prefetch(build, range(100), 1, CPU))


def test_the_error_of_a_living_worker_is_not_called_a_death():
    with pytest.raises(FileNotFoundError):
        next(prefetch(lambda _: fail(FileNotFoundError), range(100), 1, CPU))
