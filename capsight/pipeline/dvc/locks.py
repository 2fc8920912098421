"""Locks that a crash has left, and that DVC cannot tell from live ones.

DVC forgets a holder only if no process has its id. After a reboot, or in a new container, one may.
"""

import json
from pathlib import Path

import psutil

RWLOCK = Path(".dvc/tmp/rwlock")
# A process's start time is derived from the boot time, which is rounded.
_SLACK_SECONDS = 2


def has_stale_lock(root: Path) -> bool:
    """Whether DVC's lock has only dead holders, or was cut short and no DVC is running."""
    path = root / RWLOCK
    if not path.is_file():
        return False
    try:
        lock = json.loads(path.read_bytes())
        readers = [holder for holders in lock.get("read", {}).values() for holder in holders]
        ids = {holder["pid"] for holder in (*lock.get("write", {}).values(), *readers)}
    except (ValueError, AttributeError, KeyError, TypeError):
        return not any(_is_dvc_in(root, process) for process in psutil.process_iter())
    return bool(ids) and not any(_may_hold(number, path.stat().st_mtime) for number in ids)


def clear_stale_lock(root: Path) -> bool:
    if is_stale := has_stale_lock(root):
        (root / RWLOCK).unlink(missing_ok=True)
    return is_stale


def _may_hold(process_id: int, written: float) -> bool:
    try:
        process = psutil.Process(process_id)
        is_older = process.create_time() <= written + _SLACK_SECONDS
        # By its name too, in case the clock has been set forward since.
        return (is_older or process.name() == "dvc") and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _is_dvc_in(root: Path, process: psutil.Process) -> bool:
    try:
        return process.name() == "dvc" and Path(process.cwd()).is_relative_to(root)
    except psutil.Error:
        return False
