"""Makes a workspace: git, DVC and the three YAML files."""

import json
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from capsight.config.params_writer import render_params
from capsight.config.schema import Config
from capsight.errors import CapsightError
from capsight.pipeline.dvc.pipeline_file import render_pipeline
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import write_atomically
from capsight.utils.subprocesses import GIT_IDENTITY, run_tool

_FILES = (str(WorkspacePaths.pipeline), "prefect.yaml", str(WorkspacePaths.params))


def template(name: str) -> bytes:
    return (Path(__file__).parent / "templates" / f"{name}.template").read_bytes()


def check_free(root: Path) -> None:
    for name in _FILES:
        if (root / name).exists():
            raise CapsightError(f"{root / name} exists already. Choose another folder.")


def create_workspace(
    root: Path, config: Config, with_ci: bool = False, chosen: Iterable[str] = ()
) -> bool:
    """Returns whether the files were committed, which is only done in a repository made here."""
    root.mkdir(parents=True, exist_ok=True)

    # A folder that its repository ignores cannot hold DVC files, so it gets its own.
    needs_git = not _git_agrees(root, "rev-parse") or _git_agrees(root, "check-ignore", ".")
    if needs_git:
        run_tool("git", "init", "--quiet", folder=root)
    if not (root / ".dvc").is_dir():
        run_tool("dvc", "init", *([] if (root / ".git").exists() else ["--subdir"]), folder=root)
    for setting in ("core.analytics", "core.check_update"):
        run_tool("dvc", "config", setting, "false", folder=root)

    write_atomically(root / WorkspacePaths.pipeline, render_pipeline(config).encode())
    write_atomically(root / WorkspacePaths.params, render_params(config, chosen).encode())
    write_atomically(root / "prefect.yaml", template("prefect.yaml"))
    with (root / ".gitignore").open("ab") as ignored:
        ignored.write(b"\n" * (ignored.tell() > 0) + template("gitignore"))

    workflows = [str(_write_workflow(root))] if with_ci else []
    if needs_git:
        # `dvc exp run` and the record in MLflow both need a commit.
        ours = (*_FILES, ".gitignore", ".dvc", ".dvcignore")
        run_tool("git", "add", *ours, *workflows, folder=root)
        identity = () if _git_agrees(root, "var", "GIT_AUTHOR_IDENT") else GIT_IDENTITY
        run_tool("git", *identity, "commit", "-qm", "Start a capsight workspace", folder=root)
    return needs_git


def _write_workflow(root: Path) -> Path:
    """Writes the CI workflow at the repository's top, beside any workflows that are there."""
    top = Path(run_tool("git", "rev-parse", "--show-toplevel", folder=root))
    folder = root.resolve().relative_to(top.resolve()).as_posix()
    names = (f"capsight{f'-{number}' * (number > 1)}.yml" for number in count(1))
    path = next(
        candidate for name in names if not (candidate := top / ".github/workflows" / name).exists()
    )
    # GitHub would evaluate ${{ in a folder's name, unless it is itself a quoted expression.
    quoted = json.dumps(folder.replace("${{", "${{ '${{' }}"), ensure_ascii=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(template("github.yml").replace(b"WORKSPACE", quoted.encode()))
    return path


def _git_agrees(root: Path, *question: str) -> bool:
    try:
        run_tool("git", *question, folder=root)
    except CapsightError:
        return False
    return True
