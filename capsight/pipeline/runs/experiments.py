"""A finished run as a DVC experiment: a commit on top of its baseline, under `refs/exps`.

`dvc exp run --temp` and the queue make the same, but by stashing and resetting the user's files,
and without the data that git ignores. Here git works on an index of its own.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.runs.folder import RunFolder
from capsight.utils.subprocesses import GIT_IDENTITY, run_tool


@contextmanager
def _git_apart(root: Path) -> Iterator[tuple[Callable[..., str], Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        index = Path(scratch, "index")
        variables = {"GIT_INDEX_FILE": str(index)}
        yield lambda *command: run_tool("git", *command, folder=root, environment=variables), index


def tracked_tree(root: Path) -> str | None:
    """The tracked files as they are now."""
    with suppress(CapsightError, FileNotFoundError), _git_apart(root) as (git, index):
        # From the user's index, which knows the files that need not be read again.
        shutil.copy2(root / run_tool("git", "rev-parse", "--git-path", "index", folder=root), index)
        git("add", "--update")
        return git("write-tree")
    return None


def save_experiment(run: RunFolder) -> None:
    """Saves the run as an experiment, unless the repository has no commit to put it on."""
    header, copy = run.header, run.paths
    if not (header.tree and (baseline := header.git.get("mlflow.source.git.commit"))):
        return
    with _git_apart(copy.home) as (git, _):
        git("read-tree", header.tree)
        prefix = git("rev-parse", "--show-prefix")
        for name in (WorkspacePaths.params, WorkspacePaths.pipeline, WorkspacePaths.lock):
            blob = git("hash-object", "-w", "--no-filters", str(copy.root / name))
            git("update-index", "--add", "--cacheinfo", f"100644,{blob},{prefix}{name}")
        message = ("-m", f"capsight: {run.name}", "--no-gpg-sign")
        commit = git(*GIT_IDENTITY, "commit-tree", git("write-tree"), "-p", baseline, *message)
        remove_experiment(run)
        git("update-ref", f"refs/exps/{baseline[:2]}/{baseline[2:]}/{run.name}", commit)


def remove_experiment(run: RunFolder) -> None:
    root, pattern = run.home.root, f"refs/exps/*/*/{run.name}"
    with suppress(CapsightError):  # There may be no repository.
        for ref in run_tool(
            "git", "for-each-ref", "--format=%(refname)", pattern, folder=root
        ).split():
            run_tool("git", "update-ref", "-d", ref, folder=root)
