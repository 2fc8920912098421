"""The files from which a run can be made again."""

import glob
import re
from collections.abc import Iterator
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from capsight.config.documents import read_document
from capsight.config.schema import Config
from capsight.errors import CapsightError
from capsight.pipeline.paths import WorkspacePaths
from capsight.plugins import BACKBONES, OBJECTIVES, READERS, TASKS
from capsight.utils.files import read_text
from capsight.utils.secrets import without_secrets
from capsight.utils.subprocesses import run_tool

PATCH, PACKAGES = "uncommitted.patch", "packages.txt"
_LARGEST_PATCH = 5 * 2**20
# params.yaml is kept whole, dvc.lock is an output, and the rest may hold credentials.
_NOT_IN_THE_PATCH = (":!params.yaml", ":!dvc.lock", ":!.dvc/config*", ":(exclude,glob)**/.env*")


def lineage_files(params: str, patch: str, corrections: Path) -> dict[str, str]:
    """The files' texts, by their names under the run's artifact folder `lineage`."""
    installed = {d.name: d.version for d in distributions() if d.name}
    files = {
        # Comments and URLs only: the model cannot be rebuilt without the other values, and they
        # are the run's parameters anyway.
        "params.yaml": re.sub(
            r"(?<!\S)#.*|://\S+", lambda match: without_secrets(match[0]), params
        ),
        PACKAGES: "".join(f"{n}=={installed[n]}\n" for n in sorted(installed, key=str.lower)),
        PATCH: patch,
        corrections.name: read_text(corrections) if corrections.exists() else "",
    }
    return {name: text for name, text in files.items() if text}


def uncommitted_patch(paths: WorkspacePaths, config: Config) -> str:
    """The uncommitted changes to the pipeline's files. Any other file may hold anything."""
    root = paths.root
    command = ("git", "diff", "HEAD", "--no-color", "--no-ext-diff", "--binary", "--src-prefix=a/")
    try:
        top = Path(run_tool("git", "rev-parse", "--show-toplevel", folder=root)).resolve()
        wanted = [*_pipeline_files(paths, config, top), *_NOT_IN_THE_PATCH]
        patch = run_tool(*command, "--dst-prefix=b/", "--", *wanted, folder=root, whole=True)
    except CapsightError:
        return ""
    return without_secrets(patch) if len(patch) <= _LARGEST_PATCH else "# Too large to keep.\n"


def _pipeline_files(paths: WorkspacePaths, config: Config, top: Path) -> Iterator[str]:
    """Git's pathspecs for dvc.yaml, what it names, and the code of capsight and its plug-ins."""
    pipeline = read_document(paths.pipeline)
    named = [WorkspacePaths.pipeline, ".dvcignore", *pipeline.get("vars", ())]
    named += [config.data.path, config.data.images]
    for stage in (pipeline.get("stages") or {}).values():
        entry = stage.get("do", stage)
        files = [
            name for part in entry.get("params", ()) if isinstance(part, dict) for name in part
        ]
        named += [f"{entry.get('wdir', '.')}/{name}" for name in (*entry.get("deps", ()), *files)]
    for name in named:
        place = (paths.root / name).resolve() if isinstance(name, str | Path) else None
        # A dependency on the whole workspace names no file in particular.
        if place and place.is_relative_to(top) and not paths.root.resolve().is_relative_to(place):
            yield from (f":(literal){place}", f":(literal){place}.dvc")
    registries = (BACKBONES, OBJECTIVES, READERS, TASKS)
    entries = (e for r in registries for each in r.installed.values() for e in each.values())
    packages = {entry.module.partition(".")[0] for entry in entries}
    for package in sorted({*packages, "capsight", "capsight.models", "capsight.steps"}):
        if not ((spec := find_spec(package)) and spec.origin):
            continue
        if (origin := Path(spec.origin).resolve()).is_relative_to(top):
            is_folder = spec.submodule_search_locations is not None
            yield f":(glob){glob.escape(str(origin.parent))}/**/*.py" if is_folder else str(origin)
