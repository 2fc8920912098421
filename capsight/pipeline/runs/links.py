"""Links that show a run the workspace's files, so that its relative paths mean the same."""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from capsight.pipeline.paths import WorkspacePaths

_PER_RUN = (
    Path(".git"),
    Path(".dvc"),
    WorkspacePaths.params,
    WorkspacePaths.pipeline,
    WorkspacePaths.lock,
)
_PER_RUN_STATE = (WorkspacePaths.unrecorded, WorkspacePaths.cache)


def levels_above(text: str) -> int:
    """How far any path in it may climb."""
    return max((len(climb) // 3 for climb in re.findall(r"(?:\.\./)+", text)), default=0)


def link_workspace_files(paths: WorkspacePaths) -> None:
    """dvc.yaml may take variables from other files, and its outputs are not known before that."""
    for entry in paths.home.iterdir():
        link = paths.root / entry.name
        is_ours = Path(entry.name) in (*_PER_RUN, WorkspacePaths.state) or entry.suffix == ".dvc"
        if not (is_ours or os.path.lexists(link)):
            link.symlink_to(entry)


class Links:
    def __init__(self, paths: WorkspacePaths, outputs: Collection[Path]) -> None:
        """`outputs` are from the workspace's root, and are the run's own."""
        assert paths.run
        self._paths = paths
        kept = (*outputs, *_PER_RUN, *_PER_RUN_STATE)
        self._private = {Path(os.path.normpath(paths.root / name)) for name in kept}
        self._folders = {
            folder
            for path in self._private
            for folder in path.parents
            if paths.run in folder.parents
        }
        self.made: dict[Path, Path] = {}

    def make(self, named: Iterable[str]) -> None:
        """Everything beside the outputs; and of what lies further off, the places named."""
        self.remove()
        root, home = self._paths.root, self._paths.home
        # An earlier run's results must not pass for this one's.
        closed = (self._paths.state, self._paths.evaluation)
        for folder in self._folders:
            if folder.is_relative_to(root) and folder not in closed:
                for entry in (home / folder.relative_to(root)).glob("*"):
                    if entry.suffix != ".dvc":
                        self._link(folder / entry.name, entry)
        for place in sorted(named):
            if place.startswith(("../", WorkspacePaths.state.name)) and os.path.exists(
                home / place
            ):
                self._link(Path(os.path.normpath(root / place)), home / place)

    def remove(self) -> None:
        """Removes the links, with whatever a copy of the workspace has made of them."""
        # From the top, so that nothing is removed through a link.
        for path in sorted(self._folders | self._private):
            if path.is_symlink() and self._paths.run in path.parents:
                path.unlink()
        for entry in list(self._others()):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        self.made.clear()

    def _others(self) -> Iterator[Path]:
        for folder in self._folders:
            yield from (path for path in folder.glob("*") if not self._is_taken(path))

    def _is_taken(self, path: Path) -> bool:
        return path in self._private or path in self._folders

    def _link(self, link: Path, target: Path) -> None:
        is_inside = self._paths.run in link.parents
        if is_inside and not self._is_taken(link) and not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
            self.made[link] = Path(os.path.normpath(target))
