"""Runs a stage in a fork of this process, so that torch and MLflow are imported once for a run."""

import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence

from setproctitle import setproctitle

from capsight.utils.process import import_quickly

# Other systems' libraries are not safe across a fork.
FORKED = ("pretrain", "evaluate", "register") if sys.platform == "linux" else ()


# Imported while the first of them runs.
_USED_LATER = (
    "capsight.steps.evaluate",
    "capsight.evaluation.tasks.frozen",
    "capsight.steps.register",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.store.model_registry.sqlalchemy_store",
)


def import_stages() -> None:
    """Nothing here may start CUDA or OpenMP's threads, which a fork would lose."""
    if FORKED:
        import_quickly("capsight.steps.pretrain")


def run_forked(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """As a shell would run that `capsight` command. Gives its exit status."""
    import_quickly(f"capsight.steps.{command[2]}")
    child = multiprocessing.get_context("fork").Process(target=_be, args=(command, environment))
    child.start()
    try:
        for name in _USED_LATER:
            import_quickly(name)
        child.join()
    except KeyboardInterrupt:
        child.terminate()  # It saves a checkpoint first.
        child.join()
        raise
    return child.exitcode or 0


def _be(command: Sequence[str], environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    setproctitle(" ".join(command))
    sys.argv[:] = command
    sys.exit(pkgutil.resolve_name("capsight.cli.main:main")())
