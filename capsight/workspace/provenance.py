"""What a model was made from: code, data and machine."""

import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from capsight.config.documents import read_document
from capsight.config.schema import Config
from capsight.errors import CapsightError
from capsight.workspace import paths as layout
from capsight.workspace.environment import without_credentials
from capsight.workspace.processes import run_tool

PACKAGES_THAT_MATTER = ("capsight", "torch", "torchvision", "pillow", "sentencepiece")


def provenance_tags(root: Path, config: Config) -> dict[str, str]:
    data: dict[str, tuple[str, str | Path]] = {
        "source": ("prepare", config.data.path),
        "survey": ("prepare", layout.SURVEY),
        "prepared": ("prepare", layout.PREPARED),
        "vocabulary": ("vocabulary", layout.VOCABULARY),
        "tokens": ("tokenize", layout.TOKENS),
    }
    if config.data.images:
        data["images"] = ("prepare", config.data.images)
    packages = {f"package.{name}": version(name) for name in PACKAGES_THAT_MATTER}
    return _git_tags(root) | _hash_tags(root, data) | packages


def evaluation_data_tags(root: Path, config: Config) -> dict[str, str]:
    data = {f"eval.{name}": (f"evaluate@{name}", t.data) for name, t in config.evaluate.items()}
    return _hash_tags(root, data)


def _git_tags(root: Path) -> dict[str, str]:
    try:
        commit = run_tool("git", "rev-parse", "--verify", "HEAD", folder=root)
        changed = run_tool("git", "diff", "HEAD", "--name-only", "--", ":!dvc.lock", folder=root)
    except CapsightError:
        return {"git.uncommitted": "everything: there is no commit"}
    if not run_tool("git", "ls-tree", "HEAD", "dvc.yaml", folder=root):
        return {
            "mlflow.source.git.commit": commit,
            "git.uncommitted": "everything in the workspace",
        }
    uncommitted = ", ".join(changed.splitlines()[:20]) or "nothing"
    return {
        "mlflow.source.git.commit": commit,
        "git.uncommitted": uncommitted,
        "git.repository": _repository(root),
        "git.folder": run_tool("git", "rev-parse", "--show-prefix", folder=root),
    }


def _repository(root: Path) -> str:
    """Where the commit can be cloned from: the remote if it has been pushed there, or else here."""
    if "origin/" in run_tool("git", "branch", "--remotes", "--contains", "HEAD", folder=root):
        with suppress(CapsightError):
            remote = run_tool("git", "remote", "get-url", "origin", folder=root)
            return without_credentials(remote) if remote.startswith("http") else remote
    # Not the temporary copy that `dvc exp run --temp` works in.
    return run_tool(
        "git", "rev-parse", "--show-toplevel", folder=Path(os.environ.get("DVC_ROOT", root))
    )


def _hash_tags(root: Path, data: Mapping[str, tuple[str, str | Path]]) -> dict[str, str]:
    """DVC's own hashes, which it writes to dvc.lock after each stage."""
    lock = root / "dvc.lock"
    stages = read_document(lock)["stages"] if lock.exists() else {}
    return {
        f"data.{name}.md5": entry["md5"]
        for name, (stage, path) in data.items()
        for side in ("deps", "outs")
        for entry in stages.get(stage, {}).get(side, [])
        if (root / entry["path"]).resolve() == (root / path).resolve()
    }
