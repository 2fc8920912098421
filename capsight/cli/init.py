"""`capsight init`."""

import os
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from capsight.cli.init_data import absolute, as_parameter, fitting_vocabulary, read_data
from capsight.cli.source_arguments import source_overrides
from capsight.config.documents import flatten, parse_assignments
from capsight.config.loading import config_from_presets, file_overrides, preset_overrides
from capsight.config.schema import Config, Pinned
from capsight.config.sections.data import SourceConfig
from capsight.config.sections.tasks import ProbeTask, Task
from capsight.data.readers import open_source
from capsight.data.samples import Source
from capsight.errors import CapsightError
from capsight.utils.files import file_digest
from capsight.workspace.checks import check_apart, check_objective
from capsight.workspace.environment import is_registry_address
from capsight.workspace.scaffold import create_workspace

_PRESETS_FOR = {
    "captions": ["small"],
    "classes": ["small_supervised"],
    "objects": ["small", "multilabel_classification"],
}


def run(arguments: Namespace) -> None:
    root = absolute(arguments.folder)
    data = arguments.data
    is_chosen = bool(arguments.preset or arguments.config)
    presets = arguments.preset or ([] if is_chosen or data else ["scenes"])
    overrides = file_overrides(Path(arguments.config)) if arguments.config else {}
    assignments = parse_assignments(arguments.set) | source_overrides(arguments)
    source = None
    if data:
        overrides |= {"generate": {}, "data.path": data}
        own = {key: value for key, value in flatten(assignments).items() if key.startswith("data.")}
        source, places = read_data(config_from_presets(presets, overrides, own).data, root)
        print(f"Found {source.kind} in the format {source.format}.")
        assignments |= places
        presets = presets if is_chosen else _PRESETS_FOR[source.kind]
    if arguments.start_from:
        new_head = assignments.get("start_from.backbone_only") is True
        overrides |= _starting_from(arguments.start_from, root, new_head, source)
        # An objective that was asked for by its preset outranks the bundle's.
        for preset in presets:
            if objective := preset_overrides(preset).get("model.objective"):
                assignments = {"model.objective": objective} | assignments
    is_for_any_data = not arguments.config and bool({"small", "fast"} & set(presets))
    if source and source.kind == "captions" and is_for_any_data:
        pieces = fitting_vocabulary(source, config_from_presets(presets, overrides, assignments))
        overrides["vocabulary.pieces"] = pieces
    config = _with_pinned_tokenizer(config_from_presets(presets, overrides, assignments), root)
    if source:
        check_objective(config, source.kind)
    if data or arguments.probe:
        tasks = _with_probe(config, root, arguments.probe, absolute(data) if data else None)
        config = config.model_copy(update={"evaluate": tasks})

    committed = create_workspace(root, config)
    print(f"Made a workspace in {root}.")
    if all(task.kind == "captions" for task in config.evaluate.values()):
        print("It has no linear probe: that needs labelled images, given with --probe.")
    if not committed:
        print("It lies in a git repository of yours, where nothing was committed.")
    change_folder = "" if root == Path.cwd() else f"cd {shlex.quote(arguments.folder)} && "
    print(f"Next: {change_folder}capsight run")


def _starting_from(model: str, root: Path, new_head: bool, source: Source | None) -> dict[str, Any]:
    """The model's shape, and its place and digest."""
    from capsight.tracking.model_uri import open_with_digest

    bundle, digest = open_with_digest(model)
    architecture = bundle.network.architecture
    is_classifier = architecture.model.objective == "classification"
    if source and source.kind != "captions":
        head_fits = is_classifier and bundle.classes == tuple(source.classes)
    else:
        head_fits = bundle.tokenizer is not None
    backbone_only = new_head or not head_fits
    if is_registry_address(model) and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise CapsightError(
            f"{model} is in this workspace's own registry, which a new workspace cannot see. "
            "Give its bundle folder, or set MLFLOW_TRACKING_URI to a store that both use."
        )
    path = model if is_registry_address(model) else as_parameter(absolute(model), root)
    shape = architecture.model.model_dump(mode="json")
    head = {} if backbone_only else {"model": shape, "tokenize.max_length": architecture.max_length}
    return head | {
        "start_from": {"path": path, "sha256": digest, "backbone_only": backbone_only},
        "model.backbone": shape["backbone"] | {"pretrained": False, "frozen": False},
        "images.resolution": architecture.image_size,
    }


def _with_pinned_tokenizer(config: Config, root: Path) -> Config:
    reuse = config.vocabulary.reuse
    if reuse is None or reuse.sha256:
        return config
    path = absolute(reuse.path)
    pinned = None
    if path.exists():
        pinned = Pinned(path=as_parameter(path, root), sha256=file_digest(path))
    else:
        print(f"There is no tokenizer at {reuse.path}, so one will be trained.")
    vocabulary = config.vocabulary.model_copy(update={"reuse": pinned})
    return config.model_copy(update={"vocabulary": vocabulary})


def _with_probe(
    config: Config, root: Path, probe: str | None, data: Path | None
) -> dict[str, Task]:
    """Point the preset's probe at --probe, or at its namesake beside --data; else drop it."""
    probes = {name: task for name, task in config.evaluate.items() if isinstance(task, ProbeTask)}
    tasks: dict[str, Task] = {n: task for n, task in config.evaluate.items() if n not in probes}
    if probe:
        path = absolute(probe)
        check_apart(root, "--probe", path)
        open_source(str(path), SourceConfig(), labelled=True)
        return tasks | {"probe": ProbeTask(data=as_parameter(path, root))}
    for name, task in probes.items():
        places = [root / task.data, *([data.parent / Path(task.data).name] if data else [])]
        if found := next((place for place in places if place.exists()), None):
            tasks[name] = task.model_copy(update={"data": as_parameter(found, root)})
    return tasks
