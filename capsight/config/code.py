"""Code as an input of the stages: plug-ins by their source, and capsight by its revisions."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from capsight.config.schema import Config
from capsight.config.sections.tasks import TaskConfig
from capsight.config.sections.towers import PAIRED, backbone_family
from capsight.config.stage_names import Stage
from capsight.plugins import READERS, TASKS

Code = dict[str, str]
"""Digests by plug-in, and reasons by revision."""


class Revision(NamedTuple):
    """A change to capsight after which a stage gives another result for the same inputs."""

    stage: Stage
    why: str
    affects: Callable[[Config], bool] | None = None
    """Selects the configs whose results it changes, if not all."""
    affects_task: Callable[[TaskConfig], bool] | None = None
    """Selects the tasks whose scores it changes, if not all."""
    changes_signature: bool = True
    """False if a task's signature already tells the earlier scores from the new ones."""


def _has_users_data(config: Config) -> bool:
    return not (config.generate and config.data.path.startswith("data/scenes/"))


def _may_need_text_preprocessing(config: Config) -> bool:
    backbone, tower = config.model.backbone, config.model.contrastive.text_tower
    if tower.name == PAIRED:
        return "siglip2" in backbone.name.lower() or bool(backbone.folder)
    # The presets' sentence encoder has no prompt, and its tokenizer already lower-cases.
    return tower.is_named and tower.name != "sentence-transformers/all-MiniLM-L6-v2"


def _has_lora_on_timm(config: Config) -> bool:
    backbone = config.model.backbone
    return bool(backbone.lora_rank) and backbone_family(backbone.name) == "timm"


def _may_train_siglips_last_blocks(config: Config) -> bool:
    backbone = config.model.backbone
    return bool(backbone.trained_blocks and ("siglip" in backbone.name.lower() or backbone.folder))


def _has_default_retrieval_limit(task: TaskConfig) -> bool:
    return task.kind == "retrieval" and "step_limit" not in task.model_fields_set


REVISIONS: list[Revision] = [
    Revision(
        Stage.EVALUATE,
        "captions without spaces, such as Chinese ones, are scored by character",
        _has_users_data,
        lambda task: task.kind == "captions",
        changes_signature=False,
    ),
    Revision(
        Stage.EVALUATE,
        "a detector's boxes are not rounded to half precision",
        affects_task=lambda task: task.kind == "detection",
    ),
    Revision(
        Stage.PREPARE,
        "image URLs keep their query and lose their signature, and more encodings are read right",
        _has_users_data,
    ),
    Revision(
        Stage.PRETRAIN,
        "texts are lower-cased and prompted as the text tower's publisher did it",
        _may_need_text_preprocessing,
    ),
    Revision(Stage.PRETRAIN, "LoRA also trains layers that timm reads directly", _has_lora_on_timm),
    Revision(
        Stage.EVALUATE,
        "retrieval scores all images unless step_limit is set",
        affects_task=_has_default_retrieval_limit,
        changes_signature=False,
    ),
    Revision(
        Stage.PRETRAIN,
        "a retrieval check scores all images unless step_limit is set",
        lambda config: any(map(_has_default_retrieval_limit, config.train.checks.tasks.values())),
    ),
    Revision(Stage.PREPARE, "captions get a test split, and related images stay in one split"),
    Revision(Stage.EVALUATE, "each image's score is kept, and intervals go by group"),
    Revision(
        Stage.PREPARE,
        "records with several images, split lists, sidecars, tags and HTML are read",
        _has_users_data,
    ),
    Revision(
        Stage.PRETRAIN,
        "SigLIP's last blocks are trained on cached tokens, which may be in low precision",
        _may_train_siglips_last_blocks,
    ),
]
"""New revisions go at the end. An upgrade that adds none makes nothing stale."""

_REVISION = "capsight's revision"


def _revisions(is_wanted: Callable[[Revision], bool]) -> Code:
    numbered = enumerate(REVISIONS, 1)
    return {f"{_REVISION} {n}": revision.why for n, revision in numbered if is_wanted(revision)}


def revised(stage: Stage, config: Config | None = None, task: TaskConfig | None = None) -> Code:
    """The revisions of a stage; with a config or a task, only those that affect it."""
    return _revisions(
        lambda revision: (
            revision.stage == stage
            and (not (revision.affects and config) or revision.affects(config))
            and (not (revision.affects_task and task) or revision.affects_task(task))
        )
    )


def revised_scores(task: TaskConfig) -> Code:
    """The revisions that go into a task's signature."""
    signed = _revisions(lambda revision: revision.changes_signature)
    return {name: why for name, why in revised(Stage.EVALUATE, task=task).items() if name in signed}


def without_revisions(code: Code) -> Code:
    return {name: digest for name, digest in code.items() if not name.startswith(_REVISION)}


def code_of_task(task: TaskConfig) -> Code:
    return TASKS.code_of(task.kind) | READERS.code_of(
        task.reading.format if task.reading else "auto"
    )


def code_changes(before: Mapping[str, str], now: Code) -> list[str]:
    """Why a result is stale. A plug-in that it was not made with is no reason."""
    reasons = []
    for name, value in now.items():
        if name.startswith(_REVISION) and name not in before:
            reasons.append(f"this release of capsight computes it differently: {value}")
        elif not name.startswith(_REVISION) and before.get(name, value) != value:
            reasons.append(f"the code of {name} has changed")
    return reasons
