"""What a model was made from: code, data and machine."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from capsight.config.documents import read_document
from capsight.config.schema import Config
from capsight.errors import CapsightError
from capsight.workspace import layout
from capsight.workspace.processes import run_tool

_PACKAGES = ("capsight", "torch", "torchvision", "pillow", "sentencepiece")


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
    packages = {f"package.{name}": version(name) for name in _PACKAGES}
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
    uncommitted = ", ".join(changed.splitlines()[:20]) or "nothing"
    return {"mlflow.source.git.commit": commit, "git.uncommitted": uncommitted}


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
