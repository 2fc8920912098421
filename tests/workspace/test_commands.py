"""A child's error keeps its type, whatever its message says."""

import sys

import pytest

from capsight.errors import CapsightError, Paused, ResourceError, TransientError
from capsight.utils.outcomes import KilledError
from capsight.utils.subprocesses import Command

# The shell stands for DVC, which replaces its child's exit status.
BETWEEN = ["sh", "-c", '"$@" || exit 255', "sh"]
PROGRAM = """
import os, sys
import capsight.data.prepare.inspection
from capsight.cli.main import main
from capsight.errors import *

def run(*_):
    {}

capsight.data.prepare.inspection.inspect = run
sys.argv[1:] = ["inspect", "."]
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("statement", "kind", "message"),
    [
        (
            "raise CapsightError('This may pass. Unable to acquire lock')",
            CapsightError,
            "^This may",
        ),
        ("raise TransientError('plain words')", TransientError, "^plain words$"),
        ("raise Paused('saved')", Paused, "^saved$"),
        ("open('/dev/full', 'wb', buffering=0).write(b'a')", ResourceError, "No space"),
        ("os.kill(os.getpid(), 9)", KilledError, "It was killed"),
        ("1 / 0", CapsightError, "ZeroDivisionError"),
    ],
)
def test_the_type_and_message_arrive(tmp_path, statement, kind, message):
    with pytest.raises(CapsightError, match=message) as caught:
        Command([*BETWEEN, sys.executable, "-c", PROGRAM.format(statement)], tmp_path).run(print)
    assert type(caught.value) is kind
