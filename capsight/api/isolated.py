"""Runs one action of the current workspace in this process, and prints its result as JSON."""

import json
import sys

from capsight.api.parameters import call
from capsight.api.results import as_json
from capsight.api.workspace import Workspace
from capsight.utils.exit_status import exit_status


def _run(action: str, arguments: str) -> None:
    print(json.dumps(as_json(call(getattr(Workspace(), action), json.loads(arguments)))))


if __name__ == "__main__":
    sys.exit(exit_status(lambda: _run(*sys.argv[1:])))
