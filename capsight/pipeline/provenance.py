"""What a model was made from: code, data and machine."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from capsight.config.sections.data import DataConfig
from capsight.config.sections.tasks import TaskConfig
from capsight.config.stage_names import Stage
from capsight.errors import CapsightError
from capsight.pipeline.dvc.stage import locked_stages
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.secrets import without_credentials
from capsight.utils.subprocesses import run_tool

PACKAGES_THAT_MATTER = ("capsight", "torch", "torchvision", "pillow", "sentencepiece")


CONTENT_TAG = "data.prepared.content"


def provenance_tags(paths: WorkspacePaths, source: DataConfig) -> dict[str, str]:
    """The tags for a run's data and packages. `git_tags` gives the rest."""
    data: dict[str, tuple[str, str | Path]] = {
        "source": (Stage.PREPARE, source.path),
        "survey": (Stage.PREPARE, WorkspacePaths.survey),
        "prepared": (Stage.PREPARE, WorkspacePaths.prepared),
        "vocabulary": (Stage.VOCABULARY, WorkspacePaths.vocabulary),
        "tokens": (Stage.TOKENIZE, WorkspacePaths.tokens),
    }
    if source.images:
        data["images"] = (Stage.PREPARE, source.images)
    packages = {f"package.{name}": version(name) for name in PACKAGES_THAT_MATTER}
    return _hash_tags(paths, data) | packages


def labelled_content(paths: WorkspacePaths) -> str:
    """A digest of the prepared data. Unlike DVC's, it ignores images without annotations."""
    from capsight.data.shards import Shards

    return Shards(paths.prepared, ["train", "val"]).content_digest()


def evaluation_data_tags(paths: WorkspacePaths, tasks: Mapping[str, TaskConfig]) -> dict[str, str]:
    data = {f"eval.{name}": (Stage.EVALUATE.of_task(name), t.data) for name, t in tasks.items()}
    return _hash_tags(paths, data)


def git_tags(paths: WorkspacePaths) -> dict[str, str]:
    root = paths.root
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
    is_shallow = run_tool("git", "rev-parse", "--is-shallow-repository", folder=root) == "true"
    first = (
        "" if is_shallow else run_tool("git", "rev-list", "--max-parents=0", "HEAD", folder=root)
    )
    return {
        **({"git.first_commit": first.split()[-1]} if first else {}),
        "mlflow.source.git.commit": commit,
        "git.uncommitted": uncommitted,
        "git.repository": _repository(root, paths.home),
        "git.folder": run_tool("git", "rev-parse", "--show-prefix", folder=root),
    }


def _repository(root: Path, home: Path) -> str:
    """Where the commit can be cloned from: the remote if it has been pushed there, or else here."""
    if "origin/" in run_tool("git", "branch", "--remotes", "--contains", "HEAD", folder=root):
        with suppress(CapsightError):
            remote = run_tool("git", "remote", "get-url", "origin", folder=root)
            return without_credentials(remote) if remote.startswith("http") else remote
    # Not the temporary copy that `dvc exp run --temp` works in.
    return run_tool("git", "rev-parse", "--show-toplevel", folder=home)


def _hash_tags(paths: WorkspacePaths, data: Mapping[str, tuple[str, str | Path]]) -> dict[str, str]:
    """DVC's own hashes, which it writes to dvc.lock after each stage."""
    root, stages = paths.root, locked_stages(paths)
    return {
        f"data.{name}.md5": entry["md5"]
        for name, (stage, path) in data.items()
        for side in ("deps", "outs")
        for entry in stages.get(stage, {}).get(side, [])
        if (root / entry["path"]).resolve() == (root / path).resolve()
    }
