"""Settings of a whole process. Only a process that capsight started may keep them."""

import atexit
import ctypes
import gc
import logging
import os
import platform
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from capsight.errors import explained_os_error

NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "DVC_NO_ANALYTICS": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}
# MLflow and Hugging Face take these from the environment only, and some as they are imported.
_LIBRARY_DEFAULTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # transformers would ask the hub to convert a model, and to open a pull request on it.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    # It would print the tracking URI, password and all, into the output of --json.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Its own 7 take four minutes to tell of a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
}
# glibc's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_MMAP_MAX.
_TRIM_THRESHOLD, _MAP_THRESHOLD, _MOST_MAPS = -1, -3, -4

_is_ours = False
_lock, _environments = threading.Lock(), list[dict[str, str]]()


def claim_process() -> None:
    global _is_ours
    _is_ours = True
    os.environ.update(_LIBRARY_DEFAULTS | os.environ)
    # Collecting often among the objects of large libraries would take a quarter of their import,
    # and taking them apart at the exit another second.
    gc.set_threshold(50_000, 20, 20)
    atexit.register(gc.freeze)
    # Pillow warns a little below the limit that is enforced here.
    warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
    # Odd metadata is passed over, and a damaged image is reported by its name.
    warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def is_our_process() -> bool:
    return _is_ours


@contextmanager
def scoped_environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """Sets what is unset. The last block to end, in any thread, puts the environment back."""
    with _lock:
        _environments.append(dict(os.environ))
        os.environ.update({**defaults, **os.environ})
    try:
        yield
    finally:
        with _lock:
            before = _environments.pop()
            if not _environments:
                for name in os.environ.keys() - before.keys():
                    del os.environ[name]
                os.environ.update(before)


@contextmanager
def library_call() -> Iterator[None]:
    """Wraps a public function, and undoes what libraries set in the environment on import."""
    with scoped_environment(_LIBRARY_DEFAULTS), explained_os_error():
        yield


@contextmanager
def without_logging() -> Iterator[None]:
    """Silences logging, for a library that logs a traceback of what it then raises."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def without_collecting() -> Iterator[None]:
    """Collecting garbage among the objects of large libraries, which stay, costs seconds."""
    if not _is_ours:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_quickly(name: str) -> ModuleType:
    with without_collecting():
        return import_module(name)


def tune_allocator(keep_freed_memory: bool = True) -> None:
    """Kept, pages are not faulted in again at each step; returned, they leave no holes."""
    kept, returned = {_MOST_MAPS: 0, _TRIM_THRESHOLD: -1}, {_MAP_THRESHOLD: 2**20}
    if _is_ours and platform.libc_ver()[0] == "glibc":
        for option in (kept if keep_freed_memory else returned).items():
            ctypes.CDLL(None).mallopt(*option)
