"""Makes a workspace: git, DVC and the three YAML files."""

from pathlib import Path

from capsight.config.params_writer import render_params
from capsight.config.schema import Config
from capsight.errors import CapsightError
from capsight.workspace.dvc.dependencies import watching, watching_code
from capsight.workspace.paths import WorkspacePaths
from capsight.workspace.processes import run_tool

_COPIED = ("dvc.yaml", "prefect.yaml")
_STAND_IN_IDENTITY = ("-c", "user.name=capsight", "-c", "user.email=capsight@localhost")


def template(name: str) -> bytes:
    # Under another name, because DVC loads every dvc.yaml that it finds below its root.
    return (Path(__file__).parent / "templates" / f"{name}.template").read_bytes()


def create_workspace(root: Path, config: Config) -> bool:
    """Gives whether the files were committed, which is only done in a repository made here."""
    for name in (*_COPIED, WorkspacePaths.params):
        if (root / name).exists():
            raise CapsightError(f"{root / name} exists already. Choose another folder.")
    root.mkdir(parents=True, exist_ok=True)

    # A folder that its repository ignores cannot hold DVC files, so it gets its own.
    needs_git = not _git_agrees(root, "rev-parse") or _git_agrees(root, "check-ignore", ".")
    if needs_git:
        run_tool("git", "init", "--quiet", folder=root)
    if not (root / ".dvc").is_dir():
        run_tool("dvc", "init", *([] if (root / ".git").exists() else ["--subdir"]), folder=root)
    for setting in ("core.analytics", "core.check_update"):
        run_tool("dvc", "config", setting, "false", folder=root)

    for name in _COPIED:
        text = template(name).decode()
        if "captions" not in config.evaluate and "test" in config.evaluate:
            text = text.replace("captions/samples.png", "test/confusion.png")
        elif "captions" not in config.evaluate and "retrieval" in config.evaluate:
            text = text.replace("captions/samples.png", "retrieval/samples.png")
        text = watching_code(watching(text, config.data), config)
        (root / name).write_text(text, encoding="utf-8", newline="")
    (root / WorkspacePaths.params).write_text(render_params(config), encoding="utf-8")
    with (root / ".gitignore").open("ab") as ignored:
        ignored.write(b"\n" * (ignored.tell() > 0) + template("gitignore"))

    if needs_git:
        # `dvc exp run` and the record in MLflow both need a commit.
        ours = (*_COPIED, str(WorkspacePaths.params), ".gitignore", ".dvc", ".dvcignore")
        run_tool("git", "add", *ours, folder=root)
        identity = () if _git_agrees(root, "var", "GIT_AUTHOR_IDENT") else _STAND_IN_IDENTITY
        run_tool("git", *identity, "commit", "-qm", "Start a capsight workspace", folder=root)
    return needs_git


def _git_agrees(root: Path, *question: str) -> bool:
    try:
        run_tool("git", *question, folder=root)
    except CapsightError:
        return False
    return True
