"""A workspace from a git URL, and its data from the DVC remote: the worker shares no folder."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from capsight.errors import CapsightError, TransientError
from capsight.flows.support import run_task
from capsight.pipeline.overrides import outputs_locked
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import replacing, user_cache
from capsight.utils.locks import locked
from capsight.utils.secrets import without_credentials, without_secrets
from capsight.utils.subprocesses import run_tool
from capsight.utils.terminal import Report

_IS_A_CLONE = WorkspacePaths.state / "cloned"


def clone_workspace(repository: str, revision: str = "HEAD", folder: str = ".") -> dict[str, str]:
    """A pull step for prefect.yaml. `folder` is the workspace's, within the repository.

    Unlike Prefect's own step, it keeps the clone: a run can resume, and data is fetched once.
    """
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        raise CapsightError(
            "This worker has no MLFLOW_TRACKING_URI, so its models would stay in a clone. Set it."
        )
    name = hashlib.sha256(without_credentials(repository).encode()).hexdigest()[:16]
    home = user_cache() / "workspaces" / name
    try:
        with locked(home / "lock"):
            root = _checked_out(home, repository, revision) / folder
            if not (root / WorkspacePaths.pipeline).is_file():
                raise CapsightError(f"{folder} holds no workspace. Give the step its `folder`.")
            run_tool("dvc", "cache", "dir", "--local", str(home / "cache"), folder=root)
            _pull(root)
            (root / _IS_A_CLONE).mkdir(parents=True, exist_ok=True)
    except CapsightError as error:
        raise CapsightError(without_secrets(f"{repository} at {revision}: {error}")) from None
    return {"directory": str(root)}


def _checked_out(home: Path, repository: str, revision: str) -> Path:
    """A folder for each commit, so that a push does not change a run that is under way."""

    def git(*command: str, at: Path = home / "mirror") -> str:
        return run_tool("git", *command, folder=at)

    git("init", "--quiet", "--bare", "mirror", at=home)
    git(
        "fetch",
        "--quiet",
        "--prune",
        "--",
        repository,
        "+refs/heads/*:refs/heads/*",
        "+refs/tags/*:refs/tags/*",
        "+HEAD:refs/default",
    )
    wanted = "refs/default" if revision == "HEAD" else revision
    commit = git("rev-parse", "--verify", "--end-of-options", f"{wanted}^{{commit}}")
    if not (clone := home / commit[:12]).exists():
        with replacing(clone, "draft") as draft:
            git("clone", "--quiet", "--no-checkout", "mirror", draft.name, at=home)
            git("checkout", "--quiet", "--detach", commit, at=draft)
            git("remote", "set-url", "origin", without_credentials(repository), at=draft)
    return clone


def _pull(root: Path) -> None:
    """The data must be there. Outputs that nobody has pushed are made again."""
    if (root / _IS_A_CLONE).exists():
        return
    if data := run_tool("git", "ls-files", "-z", "*.dvc", folder=root).strip("\0"):
        run_tool("dvc", "pull", "--", *data.split("\0"), folder=root)
    with suppress(CapsightError):
        run_tool("dvc", "pull", "--run-cache", "--allow-missing", folder=root)


def push_outputs(paths: WorkspacePaths, retries: int) -> None:
    """Pushes to DVC's remote, so that the data that a version names is not on this worker alone."""

    if not (paths.root / _IS_A_CLONE).exists():
        return
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    def push(log: Report) -> None:
        listing = ("for-each-ref", "--format=%(objectname)", "refs/exps/*/*/*")
        runs = run_tool("git", *listing, folder=paths.root).split()
        with outputs_locked(paths, log), Repo(str(paths.root)) as repo:
            try:
                log(f"{repo.push(revs=runs, run_cache=True)} files pushed")
            except (DvcException, OSError) as error:
                raise TransientError(without_secrets(f"`dvc push` failed: {error}")) from error

    if run_tool("dvc", "remote", "list", folder=paths.root):
        run_task("push", push, retries)
