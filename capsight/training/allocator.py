"""Keeps freed memory for the next step, which would otherwise fault every page in again."""

import ctypes
import platform

# glibc's M_TRIM_THRESHOLD and M_MMAP_MAX.
_TRIM_THRESHOLD, _MOST_MAPS = -1, -4


def keep_freed_memory() -> None:
    """For the rest of the process. Only glibc hands large blocks back at once."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_MOST_MAPS, 0)
        library.mallopt(_TRIM_THRESHOLD, -1)
