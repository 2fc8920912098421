"""Noticing from inside a stage that its DVC has ended.

DVC need not be the parent. It runs a stage with $SHELL, or else /bin/sh, and Debian's sh stays in
between and outlives it, as would a launcher in dvc.yaml.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

import psutil

from capsight.utils.interrupts import as_soon_as

_STAGE = "DVC_STAGE"


def when_dvc_ends(act: Callable[[], object]) -> None:
    """Calls `act` when DVC, or a process between it and this one, ends. Outside a stage, never."""
    if _STAGE not in os.environ:
        return
    up_to_dvc: list[int] = []
    for ancestor in _ancestors():
        up_to_dvc.append(ancestor)
        if not _is_in_this_stage(ancestor):
            break
    # The children of a process that ends get another parent.
    as_soon_as(lambda: list(islice(_ancestors(), len(up_to_dvc))) != up_to_dvc, act)


def _ancestors() -> Iterator[int]:
    process_id = os.getppid()
    with suppress(psutil.Error):
        while process_id:
            yield process_id
            process_id = psutil.Process(process_id).ppid()


def _is_in_this_stage(process_id: int) -> bool:
    """DVC names the stage in its child's environment, but not in its own."""
    try:
        return psutil.Process(process_id).environ().get(_STAGE) == os.environ[_STAGE]
    except psutil.Error:
        return False
