"""The stage table: what each stage reads and writes. dvc.yaml is written from it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from pathlib import Path

from capsight.config.code import Code, code_of_task, revised
from capsight.config.schema import Config
from capsight.config.sections.towers import backbone_family
from capsight.config.stage_names import Stage
from capsight.pipeline.paths import WorkspacePaths as Paths
from capsight.plugins import BACKBONES, OBJECTIVES, READERS, TASKS

DATA, IMAGES, TASK = "${data.path}", "${data.images}", "${key}"
"""DVC's variables for the dataset, its images, and the task at hand."""


@dataclass(frozen=True)
class StageSpec:
    deps: tuple[str | Path, ...] = ()
    params: tuple[str, ...] = ()
    outs: tuple[Path, ...] = ()
    metrics: tuple[Path, ...] = ()
    foreach: str = ""
    """The section of params.yaml for each of whose keys the stage runs."""
    always_changed: bool = False
    out_options: Mapping[str, bool] = field(default_factory=dict)
    plugins: Callable[[Config, str], Code] | None = lambda config, task: {}
    """The plug-ins' code, given the task's name. With None, the stage has no code stamp."""
    keeps_its_work: bool = False
    """Whether the stage resumes by itself. If not, unrecorded outputs are put aside for it."""
    is_forked: bool = False
    """Whether a run forks it from a process that has imported its libraries."""
    uses_gpu: bool = False


def _model_code(config: Config) -> Code:
    backbone = backbone_family(config.model.backbone.name)
    return BACKBONES.code_of(backbone) | OBJECTIVES.code_of(config.model.objective)


def _training_code(config: Config, _: str) -> Code:
    checks = (TASKS.code_of(check.kind) for check in config.train.checks.tasks.values())
    return reduce(or_, checks, _model_code(config))


def _evaluation_code(config: Config, task: str) -> Code:
    settings = config.evaluate.get(task)
    return _model_code(config) | (code_of_task(settings) if settings else {})


STAGES = {
    # DVC cannot see installed code or the images that a table names, so this looks each time.
    Stage.CODE: StageSpec(
        outs=(Paths.code,),
        out_options={"persist": True},
        always_changed=True,
        plugins=None,
        keeps_its_work=True,
    ),
    Stage.GENERATE: StageSpec(params=("generate",), outs=(Paths.scenes,), foreach="generate"),
    # DVC cannot hash every URL, so for remote data this asks the server each time.
    Stage.SURVEY: StageSpec(
        outs=(Paths.survey,), always_changed=True, plugins=None, keeps_its_work=True
    ),
    Stage.PREPARE: StageSpec(
        deps=(DATA,),
        params=("data",),
        outs=(Paths.prepared, Paths.data_report),
        metrics=(Paths.prepare_metrics,),
        plugins=lambda config, task: READERS.code_of(config.data.format),
        keeps_its_work=True,
    ),
    Stage.VOCABULARY: StageSpec(
        deps=(Paths.prepared,),
        params=("vocabulary", "start_from"),
        outs=(Paths.vocabulary,),
        is_forked=True,
    ),
    Stage.TOKENIZE: StageSpec(
        deps=(Paths.prepared, Paths.vocabulary),
        params=("tokenize",),
        outs=(Paths.tokens,),
        is_forked=True,
    ),
    Stage.PRETRAIN: StageSpec(
        deps=(Paths.prepared, Paths.vocabulary, Paths.tokens),
        params=("start_from", "tokenize", "images", "model", "optimizer", "train"),
        outs=(Paths.model, Paths.training),
        metrics=(Paths.pretrain_metrics,),
        plugins=_training_code,
        keeps_its_work=True,
        is_forked=True,
        uses_gpu=True,
    ),
    Stage.EVALUATE: StageSpec(
        deps=(Paths.model, "${item.data}"),
        params=(f"evaluate.{TASK}",),
        outs=(Paths.evaluation / TASK,),
        metrics=(Paths.evaluation / f"{TASK}.json",),
        foreach="evaluate",
        plugins=_evaluation_code,
        is_forked=True,
        uses_gpu=True,
    ),
    Stage.REGISTER: StageSpec(
        deps=(Paths.model, Paths.training, Paths.evaluation, Paths.data_report),
        params=("evaluate", "registry"),
        outs=(Paths.receipt,),
        # Never pulled, and never restored from the run cache: each registry must really be told.
        out_options={"cache": False, "persist": True},
        plugins=None,
        keeps_its_work=True,
        is_forked=True,
    ),
}


def parse_command(command: object) -> tuple[Stage, str] | None:
    """The stage and task of a command in dvc.yaml, if it is one of these and needs no shell."""
    found = re.fullmatch(r'capsight stage (\w+)(?: "?([\w${}-]+)"?)?', str(command))
    return (Stage(found[1]), found[2] or "") if found and found[1] in STAGES else None


def stamp_path(stage: Stage, task: str = "") -> Path:
    """The dep through which DVC sees the stage's code, and data that it cannot hash itself."""
    return Paths.code / f"{stage.of_task(task) if task else stage}.json"


def code_of_stage(config: Config, stage: Stage, task: str = "") -> Code:
    plugins = STAGES[stage].plugins
    revisions = revised(stage, config, config.evaluate.get(task))
    return revisions | (plugins(config, task) if plugins else {})


def code_by_stage(config: Config) -> dict[str, Code]:
    """The code of each stage that has a stamp, by DVC's name for the stage."""
    return {
        stamp_path(stage, task).stem: code_of_stage(config, stage, task)
        for stage, spec in STAGES.items()
        if spec.plugins
        for task in (config.evaluate if stage is Stage.EVALUATE else [""])
    }
