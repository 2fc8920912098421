"""Scores any models on a workspace's tasks, or on those of a file."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from capsight.api.results import Evaluation
from capsight.config.loading import config_from_presets, load_config
from capsight.config.schema import Config
from capsight.config.sections.tasks import TaskConfig, declared_by
from capsight.errors import CapsightError, suggestion
from capsight.evaluation.context import EvalContext
from capsight.evaluation.evaluator import Task
from capsight.evaluation.factory import build_task
from capsight.evaluation.scoring import score
from capsight.inference.bundle import Bundle
from capsight.models.hardware import choose_hardware
from capsight.pipeline.paths import WorkspacePaths, cache_folder
from capsight.reporting.headlines import markdown_table
from capsight.utils.files import write_atomically, write_json
from capsight.utils.terminal import Report


def task_settings(
    paths: WorkspacePaths | None,
    file: str | os.PathLike[str] | None,
    overrides: Mapping[str, Any],
    cache: str | os.PathLike[str] | None,
    report: Report,
) -> tuple[Config, EvalContext]:
    if file := file or (paths.params if paths else None):
        config, base = load_config(Path(file), overrides), Path(file).parent
    elif any(key.startswith("evaluate") for key in overrides):
        config, base = config_from_presets([], {"evaluate.captions": None}, overrides), Path()
    else:
        raise CapsightError(
            "There are no tasks here. Work in a workspace, give --tasks FILE, or define one: "
            "--set 'evaluate.NAME={kind: knn, data: PATH}'."
        )
    hardware = choose_hardware(config.runtime.device)
    return config, EvalContext(
        config.runtime,
        hardware,
        cache_folder(paths, cache),
        report,
        base,
        finds_similar=config.downloads_weights,
        uses_user_cache=not cache,
    )


def evaluate(
    bundles: Mapping[str, Bundle],
    settings: Mapping[str, TaskConfig],
    names: Sequence[str],
    context: EvalContext,
    out: Path | None,
) -> Evaluation:
    for name in names:
        if name not in settings:
            raise CapsightError(f"There is no task {name}. {suggestion(name, settings)}")
    tasks = {name: build_task(settings[name], context) for name in names or settings}
    suited = {
        model: _suited(tasks, model, bundle, context.report) for model, bundle in bundles.items()
    }
    for name in names:
        if not any(name in of_model for of_model in suited.values()):
            raise CapsightError(f"{name} can score no model given. Choose another --task.")
    if not any(suited.values()):
        raise CapsightError("No task can score this model. Give other --tasks.")

    results = Evaluation()
    for number, (model, bundle) in enumerate(bundles.items()):
        context.report(f"Evaluating {model}")
        folder = out / re.sub(r"[^\w-]+", "_", f"{number}-{model}") if out else None
        results[model] = {
            name: score(task, settings[name], context, bundle, name, folder).metrics
            for name, task in suited[model].items()
        }
        results.table = markdown_table(declared_by(settings), results)
        bundle.network.cpu()
        if out:
            write_json(out / "results.json", results)
            write_atomically(out / "results.md", f"{results.table}\n".encode())
    return results


def _suited(
    tasks: dict[str, Task[Any]], model: str, bundle: Bundle, report: Report
) -> dict[str, Task[Any]]:
    reasons = {name: task.unsuited(bundle) for name, task in tasks.items()}
    for name in filter(reasons.get, reasons):
        report(f"{name} passes over {model}: {reasons[name]}.")
    return {name: task for name, task in tasks.items() if not reasons[name]}
