"""Runs the stages of dvc.yaml in order. The caller says how: a flow makes each a task."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from capsight.api.results import ModelAddress, RunResult
from capsight.config.metrics import starting_metrics
from capsight.config.sections.tasks import declared_by
from capsight.errors import CapsightError
from capsight.reporting.headlines import markdown_table
from capsight.utils.files import read_json
from capsight.utils.terminal import Report
from capsight.workspace import checks
from capsight.workspace.dvc.graph import stage_graph
from capsight.workspace.dvc.locks import RWLOCK, clear_stale_lock
from capsight.workspace.dvc.stage import RUN_TAGS
from capsight.workspace.overrides import exclusive_run
from capsight.workspace.paths import WorkspacePaths
from capsight.workspace.processes import Command

Work = Callable[[Report], object]
Execute = Callable[[str, Sequence[str], Work], object]
"""Takes a stage's name, the stages that it needs, and its work."""


def run_pipeline(
    paths: WorkspacePaths,
    overrides: Mapping[str, Any],
    tags: Mapping[str, str],
    report: Report,
    execute: Execute | None = None,
) -> RunResult:
    with exclusive_run(paths, overrides, report) as config:
        checks.check_run(paths, config)
        for stage, needs in stage_graph(paths.root).items():
            work = _reproducing(paths, stage, tags)
            try:
                execute(stage, needs, work) if execute else work(report)
            except CapsightError as error:
                raise error.within(f"Stage {stage} failed") from error
        receipt = read_json(paths.receipt)
        scores = {task: read_json(paths.task_metrics(task)) for task in config.evaluate}
        address = f"models:/{config.registry.name}/{receipt['version']}"
        start = {task: starting_metrics(own) for task, own in scores.items()}
        columns = {"starting model": start} if any(start.values()) else {}
        return RunResult(
            **receipt | {"model": ModelAddress.of(address, paths.home)},
            pretrain=read_json(paths.pretrain_metrics),
            evaluate=scores,
            table=markdown_table(
                declared_by(config.evaluate), columns | {f"version {receipt['version']}": scores}
            ),
        )


def _reproducing(paths: WorkspacePaths, stage: str, tags: Mapping[str, str]) -> Work:
    def work(report: Report) -> None:
        if clear_stale_lock(paths.root):
            report(f"Removed {RWLOCK}, which a crash had left.")
        force = ["--force"] if stage == "register" and _must_register(paths) else []
        arguments = [sys.executable, "-P", "-m", "capsight.workspace.dvc.repro", stage, *force]
        Command(arguments, paths.root, {RUN_TAGS: json.dumps(dict(tags))}).run(report)

    return work


def _must_register(paths: WorkspacePaths) -> bool:
    """DVC cannot see that the registry is another one, or was deleted."""
    store = str(paths.store)
    file = store.removeprefix("sqlite:///")
    is_deleted = file != store and not (paths.root / unquote(file)).exists()
    try:
        return is_deleted or read_json(paths.receipt)["store"] != store
    except (CapsightError, KeyError, TypeError):
        return True
