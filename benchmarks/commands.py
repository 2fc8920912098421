"""What the benchmarks share: they drive capsight as a user does."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from capsight.config.loading import config_from_presets
from capsight.utils.subprocesses import tool_environment


def set_flags(settings: Mapping[str, Any]) -> list[str]:
    return [part for k, v in settings.items() for part in ("--set", f"{k}={json.dumps(v)}")]


def run(*command: str | Path, cwd: Path | None = None, threads: int | None = None) -> str:
    """Gives what it printed. Its progress goes to standard error."""
    environment = tool_environment() | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    done = subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}\n{' '.join(map(str, command))} failed")
    return done.stdout


def preset_flags(preset: str) -> list[str]:
    """The preset as it is written: `init` would fit its flips and caption length to the data."""
    config = config_from_presets([preset])
    kept = {"images.train_transforms": config.images.train_transforms}
    kept |= {"tokenize.max_length": config.tokenize.max_length}
    return ["--preset", preset, *set_flags(kept)]


def trained(
    root: Path, preset: str, data: Path, settings: Mapping[str, Any], threads: int | None = None
) -> Path:
    """The bundle of a workspace, which is made and run unless it has been."""
    if not root.exists():
        settings = {"data.test_split": False, **settings}  # These runs choose no weights.
        run("capsight", "init", root, *preset_flags(preset), "--data", data, *set_flags(settings))
    run("dvc", "repro", cwd=root, threads=threads)
    return root / "artifacts" / "model"


def imported_resnet18(folder: Path) -> Path:
    from huggingface_hub import hf_hub_download

    name = "timm/resnet18.a1_in1k"
    if not folder.exists():
        weights = hf_hub_download(name, "model.safetensors")
        run(
            "capsight",
            "import",
            weights,
            "--out",
            folder,
            *set_flags({"model.backbone.name": name}),
        )
    return folder
