"""DVC's graph of stages."""

from graphlib import TopologicalSorter
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo

from capsight.errors import CapsightError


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
