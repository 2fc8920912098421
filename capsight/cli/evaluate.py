"""`capsight evaluate`."""

import json
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from capsight.config.documents import parse_assignments
from capsight.config.loading import config_from_presets, load_config
from capsight.config.schema import Config
from capsight.config.sections.data import is_url
from capsight.errors import CapsightError, suggestion
from capsight.evaluation.context import EvalContext
from capsight.evaluation.evaluator import Evaluator, Task
from capsight.evaluation.factory import build_task
from capsight.inference.bundle import Bundle
from capsight.models.hardware import choose_hardware
from capsight.reporting.headlines import markdown_table
from capsight.tracking.model_uri import open_bundle
from capsight.utils.files import write_atomically, write_json
from capsight.utils.terminal import report
from capsight.workspace import paths as layout


def run(arguments: Namespace) -> None:
    config, base, cache = _settings(arguments)
    for name in arguments.task:
        if name not in config.evaluate:
            raise CapsightError(f"There is no task {name}. {suggestion(name, config.evaluate)}")
    bundles = dict(_bundles(arguments))
    context = EvalContext(config.runtime, choose_hardware(config.runtime.device), cache, report)
    tasks: dict[str, Task[Any]] = {}
    for name in arguments.task or config.evaluate:
        task = config.evaluate[name]
        data = task.data if is_url(task.data) else str(base / os.path.expanduser(task.data))
        tasks[name] = build_task(task.model_copy(update={"data": data}), context)

    suited = {model: _suited(tasks, model, bundle) for model, bundle in bundles.items()}
    for name in (
        name for name in arguments.task if not any(name in own for own in suited.values())
    ):
        raise CapsightError(f"{name} can score no model given. Choose another --task.")
    if not any(suited.values()):
        raise CapsightError("No task can score this model. Give other --tasks.")
    out, results = Path(arguments.out) if arguments.out else None, dict[str, Any]()
    for number, (model, bundle) in enumerate(bundles.items()):
        report(f"Evaluating {model}")
        folder = out / re.sub(r"[^\w-]+", "_", f"{number}-{model}") if out else None
        results[model] = Evaluator(suited[model]).evaluate(bundle, folder)
        bundle.network.cpu()
        if out:
            write_json(out / "results.json", results)
            write_atomically(out / "results.md", f"{markdown_table(results)}\n".encode())
    print(json.dumps(results, indent=2) if arguments.json else markdown_table(results))


def _settings(arguments: Namespace) -> tuple[Config, Path, Path]:
    """With the folder that the tasks' paths start from, and the cache."""
    overrides = parse_assignments(arguments.set)
    try:
        root = layout.find_workspace()
    except CapsightError:
        root = None
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "capsight"
    cache = Path(arguments.cache or (root / layout.CACHE if root else user_cache))
    if arguments.tasks:
        return load_config(Path(arguments.tasks), overrides), Path(arguments.tasks).parent, cache
    if root:
        return load_config(root / layout.PARAMS, overrides), root, cache
    if not any(key.startswith("evaluate") for key in overrides):
        raise CapsightError(
            "There are no tasks here. Work in a workspace, give --tasks FILE, or define one: "
            "--set 'evaluate.NAME={kind: knn, data: PATH}'."
        )
    return config_from_presets([], {"evaluate.captions": None}, overrides), Path(), cache


def _bundles(arguments: Namespace) -> Iterator[tuple[str, Bundle]]:
    for number, model in enumerate(arguments.models):
        bundle = open_bundle(model)
        if arguments.untrained and not number:
            yield "untrained", bundle.as_untrained()
        yield model, bundle


def _suited(tasks: dict[str, Task[Any]], model: str, bundle: Bundle) -> dict[str, Task[Any]]:
    reasons = {name: task.unsuited(bundle) for name, task in tasks.items()}
    for name in filter(reasons.get, reasons):
        report(f"{name} passes over {model}: {reasons[name]}.")
    return {name: task for name, task in tasks.items() if not reasons[name]}
