"""Runs the stages of dvc.yaml in order. The caller says how: a flow makes each a task."""

from collections.abc import Callable, Sequence
from functools import partial

from capsight.api.results import ModelAddress, RunResult
from capsight.config.metrics import starting_metrics
from capsight.config.sections.tasks import declared_by
from capsight.errors import CapsightError, Pruned
from capsight.pipeline.runs.execution import Execution
from capsight.reporting.headlines import markdown_table
from capsight.utils.files import read_json
from capsight.utils.terminal import Report

Work = Callable[[Report], object]
Execute = Callable[[str, Sequence[str], Work], object]
"""Takes a stage's name, the stages that it needs, and its work."""


def run_pipeline(execution: Execution, report: Report, execute: Execute | None = None) -> RunResult:
    plan: dict[str, list[str]] = execution.ask(report, "plan")

    def work(stage: str, log: Report) -> None:
        execution.ask(log, "reproduce", stage)
        if stage == list(plan)[-1]:
            execution.ask(log, "finish")

    for stage, needs in plan.items():
        try:
            execute(stage, needs, partial(work, stage)) if execute else work(stage, report)
        except Pruned:
            raise
        except CapsightError as error:
            raise error.within(f"Stage {stage} failed") from error
    return _result(execution)


def _result(execution: Execution) -> RunResult:
    paths, config = execution.run.paths, execution.config
    receipt = read_json(paths.receipt)
    scores = {task: read_json(paths.task_metrics(task)) for task in config.evaluate}
    address = f"models:/{config.registry.name}/{receipt['version']}"
    start = {task: starting_metrics(metrics) for task, metrics in scores.items()}
    columns = {"starting model": start} if any(start.values()) else {}
    return RunResult(
        **receipt | {"model": ModelAddress.of(address, paths.home)},
        pretrain=read_json(paths.pretrain_metrics),
        evaluate=scores,
        table=markdown_table(
            declared_by(config.evaluate), columns | {f"version {receipt['version']}": scores}
        ),
        run=execution.run.name,
    )
