"""`capsight init`."""

import os
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from capsight.config.documents import parse_assignments
from capsight.config.loading import config_from_presets, file_overrides, preset_overrides
from capsight.config.schema import Config, DataConfig, Pinned, ProbeTask, Task
from capsight.data.readers import detect_format
from capsight.data.readers.class_folders import read_class_folders
from capsight.errors import CapsightError
from capsight.files import file_digest
from capsight.workspace.checks import check_apart
from capsight.workspace.creating import create_workspace
from capsight.workspace.environment import is_registry_address


def run(arguments: Namespace) -> None:
    root = _absolute(arguments.folder)
    data = _absolute(arguments.data) if arguments.data else None
    presets = arguments.preset or ([] if arguments.config else ["small" if data else "scenes"])
    overrides = file_overrides(Path(arguments.config)) if arguments.config else {}
    assignments = parse_assignments(arguments.set)
    if arguments.start_from:
        new_head = assignments.get("start_from.backbone_only") is True
        overrides |= _starting_from(arguments.start_from, root, new_head)
        # An objective that was asked for by its preset outranks the bundle's.
        for preset in presets:
            if objective := preset_overrides(preset).get("model.objective"):
                assignments = {"model.objective": objective} | assignments
    if data:
        overrides |= {"generate": {}, "data.path": _as_parameter(data, root)}
    config = config_from_presets(presets, overrides, assignments)
    config = _with_pinned_tokenizer(config, root)
    if data:
        check_apart(root, "--data", data)
        detect_format(DataConfig(path=str(data), format=config.data.format))
    if data or arguments.probe:
        tasks = _with_probe(config, root, arguments.probe, data)
        config = config.model_copy(update={"evaluate": tasks})

    committed = create_workspace(root, config)
    print(f"Made a workspace in {root}.")
    if not any(isinstance(task, ProbeTask) for task in config.evaluate.values()):
        print("It has no linear probe: that needs labelled images, given with --probe.")
    if not committed:
        print("It lies in a git repository of yours, where nothing was committed.")
    change_folder = "" if root == Path.cwd() else f"cd {shlex.quote(arguments.folder)} && "
    print(f"Next: {change_folder}capsight run")


def _starting_from(model: str, root: Path, new_head: bool) -> dict[str, Any]:
    """The model's shape, and its place and digest."""
    from capsight.opening import open_with_digest

    bundle, digest = open_with_digest(model)
    architecture = bundle.network.architecture
    backbone_only = new_head or bundle.tokenizer is None
    if is_registry_address(model) and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise CapsightError(
            f"{model} is in this workspace's own registry, which a new workspace cannot see. "
            "Give its bundle folder, or set MLFLOW_TRACKING_URI to a store that both use."
        )
    path = model if is_registry_address(model) else _as_parameter(_absolute(model), root)
    shape = architecture.model.model_dump(mode="json")
    head = {} if backbone_only else {"model": shape, "tokenize.max_length": architecture.max_length}
    return head | {
        "start_from": {"path": path, "sha256": digest, "backbone_only": backbone_only},
        "model.backbone": {
            "name": architecture.model.backbone.name,
            "pretrained": False,
            "frozen": False,
        },
        "images.resolution": architecture.image_size,
    }


def _with_pinned_tokenizer(config: Config, root: Path) -> Config:
    reuse = config.vocabulary.reuse
    if reuse is None or reuse.sha256:
        return config
    path = _absolute(reuse.path)
    pinned = None
    if path.exists():
        pinned = Pinned(path=_as_parameter(path, root), sha256=file_digest(path))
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
        path = _absolute(probe)
        check_apart(root, "--probe", path)
        read_class_folders(path)
        return tasks | {"probe": ProbeTask(data=_as_parameter(path, root))}
    for name, task in probes.items():
        places = [root / task.data, *([data.parent / Path(task.data).name] if data else [])]
        if found := next((place for place in places if place.exists()), None):
            tasks[name] = task.model_copy(update={"data": _as_parameter(found, root)})
    return tasks


def _absolute(path: str) -> Path:
    """Without following links: a link in the workspace is the path that its user means."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def _as_parameter(path: Path, root: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
