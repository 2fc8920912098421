"""The pretrain flow: every stage of dvc.yaml, each as a task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from prefect import State, flow

from capsight.api.budget import best_overrides
from capsight.api.parameters import Budget, RunOverrides
from capsight.api.pipeline import Work, run_pipeline
from capsight.api.results import RunResult
from capsight.flows.actions import described_flow
from capsight.flows.deployed import announce, machine_share
from capsight.flows.from_git import push_outputs
from capsight.flows.support import (
    Retries,
    fail_on_user_error,
    log,
    publish_summary,
    result_of,
    run_route,
    run_task,
)
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.runs.execution import Execution, executing
from capsight.pipeline.runs.submission import Snapshot, submit
from capsight.reporting.headlines import headlines
from capsight.reporting.markdown import as_markdown
from capsight.reporting.verdicts import verdict_lines
from capsight.utils.terminal import Report


@described_flow("pretrain")
def pretrain_flow(
    overrides: RunOverrides = None,
    retries: Retries = 3,
    run_tags: Annotated[dict[str, str] | None, "tags for the MLflow run, if one is started"] = None,
    budget: Budget = None,
) -> dict[str, Any]:
    """Captioned images in; an evaluated and registered backbone out."""
    paths = WorkspacePaths.find(Path())
    if budget is not None:

        def run_trial(execution: Execution, name: str) -> dict[str, Any]:
            return run_as_flow(execution, retries, name)

        with machine_share() as jobs:
            overrides = best_overrides(paths, budget, overrides or {}, run_trial, log, jobs)
    snapshot = Snapshot.of(paths)
    submission = submit(snapshot, overrides or {}, tags=run_tags or {})
    with machine_share() as jobs, executing(submission, log, jobs) as execution:
        result = _as_tasks(execution, retries)
    push_outputs(paths, retries)
    scores = [
        f"{task}, {name}: {value}"
        for task, settings in submission.config.evaluate.items()
        for name, value in headlines(settings.metrics, result.evaluate[task]).items()
    ]
    announce("registered", f"{result.model} is the candidate", *scores)
    return result.as_json()


def run_as_flow(execution: Execution, retries: int = 3, name: str | None = None) -> dict[str, Any]:
    """Runs the pretrain flow for a run that a command or a sweep has submitted already."""
    header = execution.run.header
    # Prefect takes braces in a name for a template.
    named = name and name.translate(str.maketrans("{}/", "() "))

    @flow(name=pretrain_flow.name, flow_run_name=named, persist_result=False)
    @fail_on_user_error
    def submitted(
        overrides: dict[str, Any], retries: int, run_tags: dict[str, str]
    ) -> dict[str, Any]:
        return _as_tasks(execution, retries, f"{name}: " if name else "").as_json()

    return result_of(submitted(header.overrides, retries, header.tags, return_state=True))


def _as_tasks(execution: Execution, retries: int, prefix: str = "") -> RunResult:
    states = dict[str, State[Any]]()

    def as_task(stage: str, needs: Sequence[str], work: Work) -> None:
        def named(report: Report) -> object:
            return work(lambda line: report(prefix + line))

        states[stage] = run_task(stage, named, retries, [states[name] for name in needs])

    result = run_pipeline(execution, log, as_task)
    routes = {"The run": run_route(result.as_json())}
    tasks = execution.config.evaluate
    said = (line for v in result.verdicts for line in verdict_lines(v, tasks[v["task"]].metrics))
    summary = "\n\n".join([result.table, *(as_markdown(line.strip()) for line in said)])
    publish_summary(execution.run.home, "pretrain", summary, routes)
    return result
