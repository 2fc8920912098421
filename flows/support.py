"""What the flows share: tasks with retries, failures without tracebacks, and summaries."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Annotated, Any, ParamSpec

from prefect import State, get_run_logger, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed

from capsight.errors import CapsightError, TransientError
from capsight.flows.deployed import announce
from capsight.pipeline.paths import WorkspacePaths
from capsight.reporting.markdown import as_markdown
from capsight.utils.process import library_call
from capsight.utils.terminal import Report, is_debugging
from capsight.workspace.servers.local import mlflow_page

Retries = Annotated[int, "for each task, after a transient error, such as a server that is down"]
Parameters = ParamSpec("Parameters")
_SECONDS_BEFORE_RETRIES = [5 * 4.0**tries for tries in range(5)]


def fail_on_user_error(work: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """Our errors become a failed state. Raised, Prefect would log a traceback for them."""

    @wraps(work)
    def run(*arguments: Parameters.args, **options: Parameters.kwargs) -> Any:
        try:
            with library_call():
                return work(*arguments, **options)
        except CapsightError as error:
            if is_debugging():
                raise
            announce("failed", *str(error).splitlines())
            return Failed(message=str(error), data=error)

    return run


def result_of(state: State[Any]) -> Any:
    """The result of a task or subflow, or else its error."""
    result = state.result(raise_on_failure=False)
    if state.is_completed():
        return result
    raise result if isinstance(result, CapsightError) else CapsightError(state.message)


def log(line: str) -> None:
    get_run_logger().info("%s", line)


def run_task(
    name: str, work: Callable[[Report], Any], retries: int, after: Sequence[State[Any]] = ()
) -> State[Any]:
    """The work should start a process: forking loader workers inside a task can deadlock."""

    @task(
        name=name,
        task_run_name=name,
        retries=retries,
        retry_delay_seconds=_SECONDS_BEFORE_RETRIES,
        retry_condition_fn=lambda _task, _run, state: isinstance(state.data, TransientError),
        cache_policy=NO_CACHE,
        persist_result=False,
    )
    @fail_on_user_error
    def attempt() -> State[Any]:
        return Completed(data=work(log))

    state = attempt(wait_for=[*after], return_state=True)
    result_of(state)
    return state


def run_route(results: Mapping[str, Any]) -> str:
    return f"/experiments/{results['experiment_id']}/runs/{results['run_id']}"


def publish_summary(paths: WorkspacePaths, key: str, markdown: str, routes: dict[str, str]) -> None:
    """`routes` are pages of MLflow's UI, by their titles."""
    links = [
        f"[{as_markdown(k)} in MLflow]({mlflow_page(paths, route)})" for k, route in routes.items()
    ]
    create_markdown_artifact("\n\n".join([*links, markdown]), f"{key}-summary")
