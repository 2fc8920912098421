"""The sweep flow: a pretrain flow for each trial, several at a time if wished."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.task_runners import ThreadPoolTaskRunner

from capsight.api.parameters import Jobs, SweepFile
from capsight.api.results import SweepResult
from capsight.api.sweeps import Runner, run_sweep
from capsight.config.sweep_file import Trial, load_sweep
from capsight.errors import CapsightError
from capsight.flows.actions import described_flow
from capsight.flows.deployed import announce, machine_share
from capsight.flows.from_git import push_outputs
from capsight.flows.pretrain import run_as_flow
from capsight.flows.support import (
    Retries,
    log,
    publish_summary,
    result_of,
    run_route,
)
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.sweeps.search import Outcome
from capsight.pipeline.sweeps.trials import summary


@described_flow("sweep")
def sweep_flow(file: SweepFile, retries: Retries = 3, jobs: Jobs = 1) -> dict[str, Any]:
    """Runs a sweep's trials. Run again, it skips those that are finished."""

    def at_once(attempt: Callable[[Trial], Outcome], trials: Sequence[Trial]) -> Iterator[Outcome]:
        @task(name="trial", cache_policy=NO_CACHE, persist_result=False)
        def numbered(number: int) -> Outcome:
            return attempt(trials[number])

        futures = [threads.submit(numbered, {"number": number}) for number in range(len(trials))]
        return (future.result() for future in futures)

    paths = WorkspacePaths.find(Path())
    with ThreadPoolTaskRunner[Outcome](max_workers=jobs) as threads:
        runner = Runner(
            jobs,
            lambda execution, name: run_as_flow(execution, retries, name),
            at_once,
            lambda: machine_share(jobs),
        )
        result = run_sweep(paths, load_sweep(os.fspath(file), paths.root), runner, log)
    push_outputs(paths, retries)
    publish_summary(paths, "sweep", result.table, {"The sweep": run_route(result.as_json())})
    if result.failed:
        raise _TrialsFailedError(result)
    announce("swept", *filter(None, result.table.splitlines()))
    return result.as_json()


class _TrialsFailedError(CapsightError):
    def __str__(self) -> str:
        return self.args[0].failure()


def sweep_as_flow(file: str, jobs: int) -> SweepResult:
    """The flow's result, even if it failed because some trials did."""
    try:
        done = result_of(sweep_flow(file, jobs=jobs, return_state=True))
    except _TrialsFailedError as error:
        return error.args[0]
    return SweepResult(**done, table=summary(done["trials"], done["metric"], done["best"]))
