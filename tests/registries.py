"""Trained workspaces, and forks that race each other or die at a chosen write."""

import multiprocessing
import os
import shutil
from contextlib import chdir

from sqlalchemy import event
from sqlalchemy.engine import Engine

import capsight
from capsight.cli.main import main
from support import TINY, edit_params, run_stages

DIED = 77


def trained(root, settings=None, like=None):
    """All but `register`. MLflow has not heard of its run."""
    if like:
        shutil.copytree(like, root)
        edit_params(root, settings or {})
    else:
        capsight.Workspace.create(
            root, overrides=TINY | {"evaluate.shapes": None} | (settings or {})
        )
        run_stages(root, "generate", "prepare", "vocabulary", "tokenize")
    run_stages(root, "pretrain", "evaluate captions")
    for name in ("mlruns", ".capsight/runs"):
        shutil.rmtree(root / name, ignore_errors=True)
    (root / "mlflow.db").unlink()
    return root


def _run_command(root, command, ready, dies_at):
    from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as Registry
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore as Tracking

    for store in (Registry, Tracking):
        for engine in store._engine_map.values():
            engine.dispose(close=False)  # The parent's connections are not ours.
    writes = []

    @event.listens_for(Engine, "before_cursor_execute")
    def count(connection, cursor, statement, *_):
        is_write = statement.startswith(("INSERT", "UPDATE", "DELETE"))
        if is_write and connection.get_transaction() not in writes:
            writes.append(connection.get_transaction())
            if len(writes) == dies_at:
                os._exit(DIED)

    ready.wait()
    with chdir(root):
        os._exit(main(command.split()))


def at_once(*commands, dies_at=None):
    """Each is a workspace and a `capsight` command. Gives their exit statuses."""
    import capsight.release.promotion
    import capsight.steps.register  # noqa: F401

    fork = multiprocessing.get_context("fork")
    ready = fork.Barrier(len(commands))
    processes = [
        fork.Process(target=_run_command, args=(*command, ready, dies_at)) for command in commands
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
        process.kill()
    return [process.exitcode for process in processes]
