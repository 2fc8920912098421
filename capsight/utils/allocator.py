"""What becomes of freed memory, for the rest of the process. Only glibc's allocator is told."""

import ctypes
import platform

# M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_MMAP_MAX.
_TRIM_THRESHOLD, _MAP_THRESHOLD, _MOST_MAPS = -1, -3, -4


def keep_freed_memory() -> None:
    """For speed: else each step has every page of its large tensors faulted in again."""
    _tell({_MOST_MAPS: 0, _TRIM_THRESHOLD: -1})


def return_freed_memory() -> None:
    """For room: else blocks of up to 32 MiB leave holes in the heap."""
    _tell({_MAP_THRESHOLD: 2**20})


def _tell(settings: dict[int, int]) -> None:
    for setting, value in settings.items() if platform.libc_ver()[0] == "glibc" else ():
        ctypes.CDLL(None).mallopt(setting, value)
