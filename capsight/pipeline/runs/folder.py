"""A run's folder, and the header that says what the run is."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from capsight.errors import CapsightError, printable, suggestion
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import read_if_sound, read_versioned, write_json
from capsight.utils.locks import is_held

FORMAT_VERSION = 1
_HEADER = "run.json"


@dataclass(frozen=True)
class RunHeader:
    submitted: str
    root: str
    """The path of the run's copy of the workspace, from this file."""
    overrides: dict[str, Any]
    inputs: dict[str, str]
    """Fingerprints of the data, by its place."""
    git: dict[str, str]
    patch: str
    tree: str | None
    """Git's, of the tracked files."""
    tags: dict[str, str] = field(default_factory=dict)
    """Tags for its MLflow run."""
    is_trial: bool = False
    """A sweep's trial leaves the alias `candidate` and the workspace's outputs alone."""
    pruning: dict[str, Any] | None = None
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For a finished run, what dvc.lock does not say about each stage's outputs."""
    error: str | None = None
    state: str | None = None
    """The name of its training's folder, with the checkpoints."""

    @property
    def is_finished(self) -> bool:
        return bool(self.outputs)


@dataclass(frozen=True)
class RunFolder:
    folder: Path

    @classmethod
    def named(cls, paths: WorkspacePaths, name: str) -> "RunFolder":
        runs = {run.name: run for run in all_runs(paths)}
        if name not in runs:
            hint = suggestion(name, runs) if runs else "`capsight run` makes one."
            raise CapsightError(f"There is no run {printable(name)}. {hint}")
        return runs[name]

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def home(self) -> WorkspacePaths:
        return WorkspacePaths(self.folder.parents[len(WorkspacePaths.work.parts)])

    @property
    def paths(self) -> WorkspacePaths:
        return WorkspacePaths(self.folder / self.header.root, self.home.root, self.folder)

    @property
    def lock(self) -> Path:
        return self.home.lock_file(self.name)

    @property
    def is_running(self) -> bool:
        return is_held(self.lock)

    @property
    def header(self) -> RunHeader:
        keys = [entry.name for entry in fields(RunHeader)]
        stored = read_versioned(
            self.folder / _HEADER, FORMAT_VERSION, *keys, remedy="Delete that run's folder."
        )
        return RunHeader(**{key: stored[key] for key in keys})

    def write(self, header: RunHeader) -> None:
        write_json(self.folder / _HEADER, {"format_version": FORMAT_VERSION, **asdict(header)})

    def note(self, **changes: Any) -> None:
        self.write(replace(self.header, **changes))


def all_runs(paths: WorkspacePaths) -> list[RunFolder]:
    """The runs, oldest first. One with a damaged header is left out until submitted again."""
    headers = (paths.home / WorkspacePaths.work).glob(f"*/{_HEADER}")
    sound = [
        RunFolder(header.parent)
        for header in headers
        if read_if_sound(header, FORMAT_VERSION, "root")
    ]
    return sorted(sound, key=lambda run: run.header.submitted)


def header_of(paths: WorkspacePaths) -> RunHeader | None:
    """The header of the run that a stage belongs to. None under `dvc repro`."""
    return RunFolder(paths.run).header if paths.run else None
