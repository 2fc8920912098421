"""Which of a dataset's files DVC watches, so that a change to any of them reruns `prepare`."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from capsight.config.code import code_by_stage
from capsight.config.schema import Config
from capsight.config.sections.data import DataConfig, is_url
from capsight.data.io.locations import Location
from capsight.data.samples import Record, Sample, Source
from capsight.workspace.dvc.stage import Stage
from capsight.workspace.paths import WorkspacePaths

_PATH, _IMAGES = "${data.path}", "${data.images}"
_SURVEY = f"""\
  survey:
    cmd: capsight stage survey
    always_changed: true  # DVC cannot hash every URL, so this asks the server each time.
    outs: [{WorkspacePaths.survey.as_posix()}]

"""


_CODE = f"""\
  code:
    cmd: capsight stage code
    always_changed: true  # DVC cannot see installed plug-ins, so this looks at them each time.
    outs:
      - {WorkspacePaths.code.as_posix()}: {{persist: true}}
"""


def watching_code(pipeline: str, config: Config) -> str:
    """The text of dvc.yaml, in which the stages that may use a plug-in depend on its code."""
    if not any(code_by_stage(config).values()):
        return pipeline
    for stage in ("prepare", "pretrain", "evaluate@${key}"):
        name, file = stage.partition("@")[0], f"{WorkspacePaths.code.as_posix()}/{stage}.json"
        pipeline = re.sub(
            rf"(cmd: capsight stage {name}\b.*\n +deps: .*)\]", rf'\1, "{file}"]', pipeline
        )
    return pipeline.replace("stages:\n", f"stages:\n{_CODE}", 1)


def watching(pipeline: str, config: DataConfig) -> str:
    """The text of dvc.yaml for this data. DVC has no optional dependencies."""
    usual = f'deps: ["{_PATH}"]'
    if is_url(config.path) or is_url(config.images or ""):
        pipeline = pipeline.replace("  prepare:\n", f"{_SURVEY}  prepare:\n")
        return pipeline.replace(usual, f"deps: [{WorkspacePaths.survey.as_posix()}]")
    return pipeline.replace(usual, f'deps: ["{_PATH}", "{_IMAGES}"]') if config.images else pipeline


def warning_of_unwatched(
    source: Source, stage: Stage, base: Path, report: Callable[[str], None]
) -> Source:
    """The same source, which says so once if it reads a file that `prepare` does not depend on."""
    data, places = stage.config.data, stage.listed("deps")
    if WorkspacePaths.survey.as_posix() in places:
        places += [data.path, data.images or data.path]
    watched = tuple(_full(Location.of(place, base)) for place in places)
    has_warned = False

    def look_at(file: Location) -> None:
        nonlocal has_warned
        if not has_warned and not _full(file).startswith(watched):
            has_warned = True
            report(
                f"Warning: DVC does not watch {file}, so changing it will rerun nothing. "
                "Add its folder to the deps of prepare in dvc.yaml."
            )

    def records() -> Iterator[Record]:
        for file in source.files:
            look_at(file)
        for record in source.records():
            if isinstance(record, Sample) and isinstance(record.image, Location):
                look_at(record.image)
            yield record

    return replace(source, records=records)


def _full(place: Location) -> str:
    return f"{place}/" if place.fs else os.path.abspath(place.on_disk) + os.sep
