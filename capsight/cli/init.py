"""`capsight init`."""

import os
import shlex
from argparse import Namespace
from pathlib import Path

from capsight.config.documents import parse_assignments
from capsight.config.loading import config_from_presets
from capsight.config.schema import Config, DataConfig, ProbeTask, Task
from capsight.data.readers import detect_format
from capsight.data.readers.class_folders import read_class_folders
from capsight.workspace.creating import create_workspace


def run(arguments: Namespace) -> None:
    root = _absolute(arguments.folder)
    overrides = parse_assignments(arguments.set)
    presets = arguments.preset or ["small" if arguments.data else "scenes"]
    data = _absolute(arguments.data) if arguments.data else None
    if data:
        overrides = {"generate": {}, "data.path": _as_parameter(data, root)} | overrides
    config = config_from_presets(presets, overrides)
    if data:
        detect_format(DataConfig(path=str(data), format=config.data.format))
    if data or arguments.probe:
        tasks = _with_probe(config, root, arguments.probe, data)
        config = config.model_copy(update={"evaluate": tasks})

    committed = create_workspace(root, config)
    print(f"Made a workspace in {root} from the preset {', '.join(presets)}.")
    if not any(isinstance(task, ProbeTask) for task in config.evaluate.values()):
        print("It has no linear probe: that needs labelled images, given with --probe.")
    if not committed:
        print("It lies in a git repository of yours, where nothing was committed.")
    change_folder = "" if root == Path.cwd() else f"cd {shlex.quote(arguments.folder)} && "
    print(f"Next: {change_folder}capsight run")


def _with_probe(
    config: Config, root: Path, probe: str | None, data: Path | None
) -> dict[str, Task]:
    """Point the preset's probe at --probe, or at its namesake beside --data; else drop it."""
    probes = {name: task for name, task in config.evaluate.items() if isinstance(task, ProbeTask)}
    tasks: dict[str, Task] = {n: task for n, task in config.evaluate.items() if n not in probes}
    if probe:
        path = _absolute(probe)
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
