"""Makes a flow of an action: it takes the action's parameters, and runs it in a process."""

import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect import flow
from pydantic import Field

from capsight.api.parameters import ActionParameter, parameters_of
from capsight.flows.support import fail_on_user_error, result_of, run_task
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.subprocesses import Command

Body = Callable[..., Any]
_LIMITS: dict[str, Any] = {"retries": {"ge": 0, "le": 5}, "jobs": {"ge": 1}}


def described_flow(name: str, action: Body | None = None, *left_out: str) -> Callable[[Body], Any]:
    """A flow's parameters are its function's, and then for `**options` the action's others."""

    def decorate(body: Body) -> Any:
        declared = parameters_of(body)
        taken = {*left_out, *(parameter.name for parameter in declared)}
        inherited = [p for p in (parameters_of(action) if action else ()) if p.name not in taken]
        parameters = list(map(_for_prefect, [*declared, *inherited]))
        signature = inspect.Signature(parameters)

        def run(*arguments: Any, **keywords: Any) -> Any:
            return fail_on_user_error(body)(**signature.bind(*arguments, **keywords).arguments)

        for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(run, attribute, getattr(body, attribute))
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        vars(run)["__signature__"] = signature
        return flow(name=f"{name}-flow", persist_result=False)(run)

    return decorate


def _for_prefect(parameter: ActionParameter) -> inspect.Parameter:
    if parameter.default == ():
        parameter = parameter._replace(type=parameter.type | None, default=None)
    limits = _LIMITS.get(parameter.name, {})
    described = Field(description=parameter.help, **limits)
    return parameter._replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD).annotated(described)


def run_action(action: Body, retries: int, **arguments: Any) -> Any:
    """Calls a method of the workspace as a task, and returns its result as JSON's values."""
    given = json.dumps({k: v for k, v in arguments.items() if v is not None}, default=str)
    words = [sys.executable, "-P", "-m", "capsight.api.isolated", action.__name__, given]
    command = Command(words, WorkspacePaths.find(Path()).root, has_result=True)
    return json.loads(result_of(run_task(action.__name__, command.run, retries)))
