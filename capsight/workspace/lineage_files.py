"""The files from which a run can be made again."""

import re
from importlib.metadata import distributions
from pathlib import Path

from capsight.errors import CapsightError
from capsight.utils.secrets import without_secrets
from capsight.workspace.processes import run_tool

PATCH, PACKAGES = "uncommitted.patch", "packages.txt"
_LARGEST_PATCH = 5 * 2**20
# params.yaml is kept whole, dvc.lock is an output, and the rest may hold credentials.
_NOT_IN_THE_PATCH = (":!params.yaml", ":!dvc.lock", ":!.dvc/config*", ":(exclude,glob)**/.env*")


def lineage_files(params: str, patch: str) -> dict[str, str]:
    """By their names under the run's artifact folder `lineage`."""
    installed = {d.name: d.version for d in distributions() if d.name}
    files = {
        # Comments and URLs only: the model cannot be rebuilt without the other values, and they
        # are the run's parameters anyway.
        "params.yaml": re.sub(r"(?<!\S)#.*|://\S+", lambda own: without_secrets(own[0]), params),
        PACKAGES: "".join(f"{n}=={installed[n]}\n" for n in sorted(installed, key=str.lower)),
        PATCH: patch,
    }
    return {name: text for name, text in files.items() if text}


def uncommitted_patch(root: Path) -> str:
    command = ("git", "diff", "HEAD", "--no-color", "--no-ext-diff", "--binary", "--src-prefix=a/")
    try:
        patch = run_tool(
            *command, "--dst-prefix=b/", "--", *_NOT_IN_THE_PATCH, folder=root, whole=True
        )
    except CapsightError:
        return ""
    return without_secrets(patch) if len(patch) <= _LARGEST_PATCH else "# Too large to keep.\n"
