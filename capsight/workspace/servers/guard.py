"""Runs a server until its standard input closes, as it does even when the parent is killed."""

import select
import subprocess
import sys

from capsight.utils.interrupts import ignore_interrupts
from capsight.workspace.processes import stop_with_descendants


def _guard(command: list[str]) -> int:
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    ignore_interrupts()  # Whoever stops this tells the server too.
    while server.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass
    stop_with_descendants(server)
    return server.returncode or 0


if __name__ == "__main__":
    sys.exit(_guard(sys.argv[1:]))
