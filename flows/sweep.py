"""The sweep flow: a pretrain flow for each trial, several at a time if wished."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.task_runners import ThreadPoolTaskRunner
from pydantic import Field

from capsight.api.results import SweepResult
from capsight.api.sweeps import Runner, run_sweep
from capsight.config.sweep_file import Trial
from capsight.errors import CapsightError
from capsight.flows.deployed import announce, machine_share
from capsight.flows.from_git import push_outputs
from capsight.flows.pretrain import run_as_flow
from capsight.flows.support import Retries, fail_on_user_error, log, publish_summary, run_route
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.sweeps.search import Outcome


@flow(name="sweep-flow", persist_result=False)
@fail_on_user_error
def sweep_flow(
    file: str, retries: Retries = 3, jobs: Annotated[int, Field(ge=1)] = 1
) -> dict[str, Any]:
    """Runs a sweep's trials. Run again, it skips those that are finished.

    Args:
        file: A sweep file in the workspace, or the name of a published ablation.
        retries: For each stage, after a transient error, such as a server that is down.
        jobs: Trials at a time. Each also needs one of the worker's slots.
    """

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
        result = run_sweep(paths, file, runner, log)
    push_outputs(paths, retries)
    publish_summary(paths, "sweep", result.table, {"The sweep": run_route(result.as_json())})
    if result.failed:
        raise TrialsFailedError(result)
    announce("swept", *filter(None, result.table.splitlines()))
    return result.as_json()


class TrialsFailedError(CapsightError):
    def __init__(self, result: SweepResult) -> None:
        super().__init__(result)
        self.results = result.as_json()

    def __str__(self) -> str:
        failed = self.args[0].failed
        listed = "".join(f"\n  {trial['name']}: {trial['error']}" for trial in failed)
        return f"{len(failed)} of the trials failed. A new run tries only those.{listed}"
