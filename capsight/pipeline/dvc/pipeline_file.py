"""Writes dvc.yaml from the stage table."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from capsight.config.documents import dump_yaml, parse_yaml
from capsight.config.schema import Config
from capsight.config.sections.data import DataConfig, is_url
from capsight.config.stage_names import Stage
from capsight.pipeline.paths import WorkspacePaths
from capsight.pipeline.stages import DATA, IMAGES, STAGES, TASK, stamp_path

_HEADER = "# The pipeline. The Prefect flow reads it from here too, with any stage that you add.\n"


def render_pipeline(config: Config) -> str:
    stages = {str(stage): stage_entry(stage) for stage in STAGES if stage is not Stage.SURVEY}
    if config.data.images:  # DVC has no optional dependencies.
        stages[Stage.PREPARE]["deps"].append(IMAGES)
    _add_survey(stages, config.data)
    return _HEADER + dump_yaml({"stages": stages, "plots": _plots(config)})


def with_survey(pipeline: str, data: DataConfig) -> str:
    """The text of a dvc.yaml, with the stage `survey` if the data has become remote."""
    document = parse_yaml(pipeline, WorkspacePaths.pipeline, keep_comments=True)
    stages = document.get("stages") if isinstance(document, dict) else None
    return dump_yaml(document) if _add_survey(stages or {}, data) else pipeline


def stage_entry(stage: Stage) -> dict[str, Any]:
    spec, task = STAGES[stage], TASK if stage is Stage.EVALUATE else ""
    options = dict(spec.out_options)
    lists = {
        "deps": _names([*spec.deps, *[stamp_path(stage, task)] * bool(spec.plugins)]),
        "params": list(spec.params),
        "outs": [{name: options} if options else name for name in _names(spec.outs)],
        "metrics": _names(spec.metrics),
    }
    entry: dict[str, Any] = {"cmd": f"capsight stage {stage}" + f' "{task}"' * bool(task)}
    entry |= {"always_changed": True} if spec.always_changed else {}
    entry |= {key: values for key, values in lists.items() if values}
    return {"foreach": f"${{{spec.foreach}}}", "do": entry} if spec.foreach else entry


def _names(places: Iterable[str | Path]) -> list[str]:
    return [Path(place).as_posix() for place in places]


def _add_survey(stages: dict[str, Any], data: DataConfig) -> bool:
    deps = stages.get(Stage.PREPARE, {}).get("deps", [])
    if (
        Stage.SURVEY in stages
        or DATA not in deps
        or not (is_url(data.path) or is_url(data.images or ""))
    ):
        return False
    stages[str(Stage.SURVEY)] = stage_entry(Stage.SURVEY)
    deps[deps.index(DATA)] = WorkspacePaths.survey.as_posix()
    if IMAGES in deps:  # The survey covers them too.
        deps.remove(IMAGES)
    return True


def _plots(config: Config) -> list[Any]:
    train, val, rates = _names(WorkspacePaths.training / f"{n}.csv" for n in ("train", "val", "lr"))
    pictures = (
        WorkspacePaths.evaluation / name / task.picture
        for name, task in config.evaluate.items()
        if task.picture
    )
    return [
        {"loss": {"x": "step", "y": {train: "loss", val: "loss"}}},
        {"learning_rate": {"x": "step", "y": {rates: ["backbone", "head"]}, "y_label": "rate"}},
        {"throughput": {"x": "step", "y": {train: "images_per_second"}}},
        *_names(pictures)[:1],
    ]
