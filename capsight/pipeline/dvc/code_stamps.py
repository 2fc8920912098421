"""The files in artifacts/code, through which DVC sees the inputs that it cannot hash itself.

Each stage depends on one. It names the stage's code, and digests the data outside its other deps.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from capsight.config.code import Code, code_changes
from capsight.config.schema import Config
from capsight.pipeline.dvc.replaced_files import forget_replaced_files
from capsight.pipeline.dvc.stage import locked_stages
from capsight.pipeline.dvc.unwatched import unwatched_data
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.stages import code_by_stage
from capsight.utils.files import read_if_sound, write_atomically
from capsight.utils.terminal import report

FORMAT_VERSION = 1


def read_code(path: Path) -> Code:
    return (read_if_sound(path, FORMAT_VERSION, "code") or {}).get("code", {})


def stamp_content(code: Code, data: Mapping[str, str] | None = None) -> bytes:
    stamp = {"format_version": FORMAT_VERSION, "code": code} | ({"data": data} if data else {})
    return (json.dumps(stamp, indent=2, ensure_ascii=False) + "\n").encode()


def write_code_stamps(paths: WorkspacePaths, config: Config) -> None:
    forget_replaced_files(paths, config)
    codes = code_by_stage(config)
    data = unwatched_data(paths, config)
    has_run = locked_stages(paths)
    for name, code in codes.items():
        path = paths.code / f"{name}.json"
        if name in has_run and (reasons := code_changes(read_code(path), code)):
            report(f"{name} is stale: {'; '.join(reasons)}.")
        write_atomically(path, stamp_content(code, data.get(name)))
    for path in paths.code.glob("*.json"):
        if path.stem not in codes:
            path.unlink()
