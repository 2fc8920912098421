"""Code as an input of the stages: plug-ins by their source, and capsight by its revisions."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from capsight.config.schema import Config
from capsight.config.sections.tasks import TaskConfig
from capsight.config.sections.towers import backbone_family
from capsight.plugins import BACKBONES, OBJECTIVES, READERS, TASKS

Code = dict[str, str]
"""Digests by plug-in, and reasons by revision. Empty for the first release's code."""


class Revision(NamedTuple):
    """A change to capsight after which a stage gives another result for the same inputs."""

    stage: str
    why: str
    affects: Callable[[Config], bool] | None = None
    """If it changes only some settings' results."""


REVISIONS: list[Revision] = []
"""Only ever add to its end. An upgrade that adds none makes nothing stale."""

_REVISION = "capsight's revision"


def revised(stage: str, config: Config | None = None) -> Code:
    return {
        f"{_REVISION} {number}": own.why
        for number, own in enumerate(REVISIONS, 1)
        if own.stage == stage and (not (own.affects and config) or own.affects(config))
    }


def code_of_task(task: TaskConfig) -> Code:
    return TASKS.code_of(task.kind) | READERS.code_of(
        task.reading.format if task.reading else "auto"
    )


def code_of_stage(config: Config, stage: str, task: str = "") -> Code:
    code = revised(stage, config)
    if stage == "prepare":
        code |= READERS.code_of(config.data.format)
    if stage in ("pretrain", "evaluate"):
        code |= BACKBONES.code_of(backbone_family(config.model.backbone.name))
        code |= OBJECTIVES.code_of(config.model.objective)
    if stage == "pretrain":
        for check in config.train.checks.tasks.values():
            code |= TASKS.code_of(check.kind)
    if stage == "evaluate" and task in config.evaluate:
        code |= code_of_task(config.evaluate[task])
    return code


def code_by_stage(config: Config) -> dict[str, Code]:
    """By DVC's names for the stages."""
    names = ["generate", "prepare", "vocabulary", "tokenize", "pretrain"]
    names += [f"evaluate@{task}" for task in config.evaluate]
    return {name: code_of_stage(config, *name.split("@")) for name in names}


def code_changes(before: Mapping[str, str], now: Code) -> list[str]:
    """Why a result is stale. A plug-in that it was not made with is no reason."""
    reasons = []
    for name, value in now.items():
        if name.startswith(_REVISION) and name not in before:
            reasons.append(f"this release of capsight computes it differently: {value}")
        elif not name.startswith(_REVISION) and before.get(name, value) != value:
            reasons.append(f"the code of {name} has changed")
    return reasons
