"""DVC's stages as Prefect tasks."""

import subprocess
from collections import deque
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from dvc.exceptions import DvcException
from dvc.repo import Repo
from prefect import State, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed

from capsight.errors import ERROR_PREFIX, CapsightError
from capsight.workspace.environment import tool_environment
from capsight.workspace.processes import stop_with_descendants

_DVC_ADVICE = (
    "To track the changes",
    "git add ",
    "To enable auto staging",
    "dvc config",
    "Use `dvc",
)


def stage_graph(root: Path) -> dict[str, list[str]]:
    """Each stage of dvc.yaml with those that it needs, in an order in which they can run."""
    try:
        with Repo(str(root)) as repo:
            # Only the root's dvc.yaml: the graph also holds `dvc add`ed data and other files.
            names = {
                stage: stage.name
                for stage in repo.index.graph
                if getattr(stage, "name", None) and Path(stage.path) == root / "dvc.yaml"
            }
            needs = {
                name: sorted(names[s] for s in repo.index.graph.successors(stage) if s in names)
                for stage, name in names.items()
            }
    except DvcException as error:
        raise CapsightError(f"DVC cannot read the pipeline in {root}: {error}") from error
    return {name: needs[name] for name in TopologicalSorter(needs).static_order()}


@task(cache_policy=NO_CACHE, persist_result=False)
def reproduce(root: Path, stage: str, force: bool) -> State[Any]:
    """Let DVC bring one stage up to date. In a subprocess: forking inside a task can deadlock."""
    logger, last_lines = get_run_logger(), deque[str](maxlen=200)
    child = subprocess.Popen(
        ["dvc", "repro", "--single-item", *(["--force"] if force else []), stage],
        cwd=root,
        env=tool_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    try:
        for line in child.stdout or ():
            if line.strip() and not line.strip().startswith(_DVC_ADVICE):
                last_lines.append(line.rstrip())
                logger.info("%s", line.rstrip())
        # A state, not an exception, for which Prefect would log a traceback of this function.
        return Failed(message=_cause(list(last_lines))) if child.wait() else Completed()
    finally:
        stop_with_descendants(child)


def _cause(lines: list[str]) -> str:
    """The stage's own message if it gave one, else how its output ended."""
    for index, line in enumerate(lines):
        if line.startswith(ERROR_PREFIX):
            own = [text for text in lines[index:] if not text.startswith("ERROR: failed to")]
            return "\n".join(own).removeprefix(ERROR_PREFIX)
    return "\n".join(lines[-4:])
