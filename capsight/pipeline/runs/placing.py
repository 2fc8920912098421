"""Makes a finished run's outputs the workspace's."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from dvc.output import loadd_from
from dvc.repo import Repo
from dvc.rwlock import rwlock
from dvc.stage import PipelineStage

from capsight.config.documents import dump_yaml, read_document
from capsight.config.stage_names import Stage
from capsight.errors import CapsightError
from capsight.pipeline.dvc.errors import explained_dvc_error
from capsight.pipeline.dvc.locks import RWLOCK, clear_stale_lock
from capsight.pipeline.dvc.stage import locked_stages
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.runs.folder import RunFolder
from capsight.utils.exit_status import exit_status
from capsight.utils.files import write_atomically
from capsight.utils.interrupts import uninterrupted
from capsight.utils.terminal import Report, report


def pipeline_stages(repo: Repo) -> dict[str, Any]:
    """The stages of the root's dvc.yaml. DVC also knows of `dvc add`ed data, and of other files."""
    pipeline = Path(repo.root_dir) / WorkspacePaths.pipeline
    stages = (stage for stage in repo.index.stages if isinstance(stage, PipelineStage))
    return {stage.name: stage for stage in stages if Path(stage.path) == pipeline}


def copy_output(source: Path, target: Path) -> None:
    """Copies an output that DVC does not cache."""
    if source.is_dir():
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)
    elif source.exists():
        write_atomically(target, source.read_bytes())


def place_outputs(run: RunFolder, report: Report) -> None:
    """The caller holds the workspace's lock.

    dvc.lock goes first, so that after a kill DVC sees what is amiss, and has it in its cache.
    """
    paths, home = run.paths, run.home
    if clear_stale_lock(home.root):
        report(f"Removed {RWLOCK}, which a crash had left.")
    # Not by the workspace's pipeline: by now it may have other tasks, or be half edited.
    lock, kinds = read_document(paths.lock), run.header.outputs
    lock["stages"] = {name: entry for name, entry in lock["stages"].items() if name in kinds}
    with explained_dvc_error(), Repo(str(home.root)) as repo:
        outputs = []
        for name, entry in lock["stages"].items():
            _make_relative(entry, home.root)
            outputs += _outputs(repo, entry, **kinds[name])
        if missing := [out for out in outputs if out.use_cache and out.changed_cache()]:
            raise CapsightError(
                f"DVC's cache no longer has {missing[0].def_path} of {run.name}. Run it again."
            )
        written = [out.fs_path for out in outputs]
        hardlink = repo.config["core"].get("hardlink_lock", False)
        with (
            repo.lock,
            rwlock(repo.tmp_dir, repo.fs, "capsight", [], written, hardlink),
            uninterrupted(),
        ):
            earlier = locked_stages(home)
            if earlier != lock["stages"]:
                write_atomically(home.lock, dump_yaml(lock).encode())
            _remove_other_tasks(home, earlier.keys() - kinds.keys())
            for out in outputs:
                if out.use_cache:
                    out.checkout(force=True)  # Only the files that differ.
                else:
                    path = Path(out.fs_path)
                    copy_output(paths.root / os.path.relpath(path, home.root), path)


def describe_outputs(repo: Repo) -> dict[str, dict[str, Any]]:
    """What dvc.lock does not say of each stage's."""
    return {
        name: {
            "folder": os.path.relpath(stage.wdir, repo.root_dir),
            "uncached": [out.def_path for out in stage.outs if not out.use_cache],
        }
        for name, stage in pipeline_stages(repo).items()
    }


def _outputs(repo: Repo, entry: dict[str, Any], folder: str, uncached: list[str]) -> list[Any]:
    root = Path(repo.root_dir)
    stage = PipelineStage(
        repo, str(root / WorkspacePaths.pipeline), wdir=os.path.normpath(root / folder)
    )
    listed = [{**out, "cache": out["path"] not in uncached} for out in entry.get("outs", ())]
    return loadd_from(stage, listed)


def _make_relative(entry: dict[str, Any], root: Path) -> None:
    """Rewrites a dep as the workspace's DVC spells an absolute path that lies inside it."""
    for dependency in entry.get("deps", ()):
        if Path(dependency["path"]).is_relative_to(root):
            dependency["path"] = Path(dependency["path"]).relative_to(root).as_posix()


def _remove_other_tasks(home: WorkspacePaths, stages: set[str]) -> None:
    for kind, _, task in (name.partition("@") for name in stages):
        if kind == Stage.EVALUATE and task.replace("-", "_").isidentifier():
            shutil.rmtree(home.evaluation / task, ignore_errors=True)
            home.task_metrics(task).unlink(missing_ok=True)


if __name__ == "__main__":
    sys.exit(exit_status(lambda: place_outputs(RunFolder(Path(sys.argv[1])), report)))
