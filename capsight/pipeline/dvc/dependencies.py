"""Which of a dataset's places dvc.yaml lists, so that a change to any reruns `prepare`."""

import re

from capsight.config.sections.data import DataConfig, is_url
from capsight.pipeline.paths import WorkspacePaths

IMAGES = "${data.images}"
_PATH = re.compile(r"""["']\$\{data\.path\}["']""")
_SURVEY = f"""\
  survey:
    cmd: capsight stage survey
    always_changed: true  # DVC cannot hash every URL, so this asks the server each time.
    outs: [{WorkspacePaths.survey.as_posix()}]

"""


def watching_urls(pipeline: str, config: DataConfig) -> str:
    """The text of dvc.yaml with the stage `survey`, if the data is remote and it lacks that."""
    is_remote = is_url(config.path) or is_url(config.images or "")
    if not is_remote or "capsight stage survey" in pipeline or not _PATH.search(pipeline):
        return pipeline
    pipeline = pipeline.replace("  prepare:\n", f"{_SURVEY}  prepare:\n")
    return _PATH.sub(WorkspacePaths.survey.as_posix(), pipeline, count=1)


def watching(pipeline: str, config: DataConfig) -> str:
    """The text of a new dvc.yaml for this data. DVC has no optional dependencies."""
    pipeline = watching_urls(pipeline, config)
    return _PATH.sub(rf'\g<0>, "{IMAGES}"', pipeline) if config.images else pipeline
