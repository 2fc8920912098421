"""Which code a stage's outputs were made by. The stamp lies among them, so DVC carries it."""

from pathlib import Path

from capsight.config.code import Code, code_changes, code_of_stage
from capsight.config.schema import Config
from capsight.utils.files import read_if_sound, write_json
from capsight.workspace.paths import WorkspacePaths

FORMAT_VERSION = 1


def _stamp(paths: WorkspacePaths, stage: str, task: str) -> Path | None:
    """Where a stage has one, in an output that training does not depend on."""
    folder = {
        "generate": paths.scenes,
        "prepare": paths.data_report,
        "vocabulary": paths.vocabulary,
        "tokenize": paths.tokens,
        "pretrain": paths.training,
        "evaluate": paths.evaluation / task,
    }.get(stage)
    return folder and folder / "code.json"


def read_code(path: Path) -> Code:
    return (read_if_sound(path, FORMAT_VERSION, "code") or {}).get("code", {})


def write_code(path: Path, code: Code) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, "code": code})


def stamp_outputs(paths: WorkspacePaths, stage: str, task: str, code: Code) -> None:
    if code and (path := _stamp(paths, stage, task)):
        write_code(path, code)


def outdated_by_code(paths: WorkspacePaths, config: Config, stage: str, task: str) -> list[str]:
    """Why today's code would not give the outputs that are there."""
    path = _stamp(paths, stage, task)
    return code_changes(read_code(path), code_of_stage(config, stage, task)) if path else []
