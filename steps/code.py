"""Writes down the plug-ins' code, so that `dvc repro` sees it change."""

from capsight.config.code import code_by_stage, code_changes
from capsight.utils.terminal import report
from capsight.workspace.dvc.code_stamps import read_code, write_code
from capsight.workspace.dvc.stage import Stage


def run(stage: Stage) -> None:
    for name, code in code_by_stage(stage.config).items():
        path = stage.paths.code / f"{name}.json"
        if reasons := code_changes(read_code(path), code):
            report(f"{name} is stale: {'; '.join(reasons)}.")
        write_code(path, code)
