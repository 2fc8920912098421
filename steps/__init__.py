"""One thin module per DVC stage. Each has `run(config)`, and runs in the workspace's root."""

import sys


def report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
