"""Runs a server, and stops it when the process that started this one ends or is killed."""

import subprocess
import sys
import threading

from capsight.utils.interrupts import end_with_parent, ignore_interrupts
from capsight.utils.subprocesses import stop_with_descendants


def _guard(parent: int, command: list[str]) -> int:
    server = subprocess.Popen(command)
    ignore_interrupts()  # Whoever stops this process tells the server too.
    is_orphan = threading.Event()
    end_with_parent(parent, is_orphan.set)
    while server.poll() is None and not is_orphan.wait(0.1):
        pass
    stop_with_descendants(server)
    return server.returncode or 0


if __name__ == "__main__":
    sys.exit(_guard(int(sys.argv[1]), sys.argv[2:]))
