"""Everything that depends on where a workspace is. The outputs match dvc.yaml."""

import os
from dataclasses import dataclass
from pathlib import Path

from capsight.errors import CapsightError
from capsight.tracking.address import StoreAddress, sqlite_uri
from capsight.utils.files import user_cache, user_features

RUN_FOLDER = "CAPSIGHT_RUN_FOLDER"
"""The variable that tells a stage which run it belongs to."""


@dataclass(frozen=True)
class Subpath:
    """A path below an object's folder, which `base` names. Read from the class, it is relative."""

    name: str
    base: str = "root"

    def __get__(self, holder: object, owner: type) -> Path:
        return getattr(holder, self.base) / self.name if holder else Path(self.name)


@dataclass(frozen=True)
class WorkspacePaths:
    root: Path
    original: Path | None = None
    """The user's workspace, if this is a run's folder, or that of `dvc exp run --temp`."""
    run: Path | None = None
    """Where the run's header is, if capsight started it."""

    params, pipeline, lock = Subpath("params.yaml"), Subpath("dvc.yaml"), Subpath("dvc.lock")
    scenes = Subpath("data/scenes")
    artifacts = Subpath("artifacts")
    survey = Subpath("artifacts/survey.json")
    prepared = Subpath("artifacts/prepared")
    prepare_metrics = Subpath("artifacts/prepare.json")
    data_report = Subpath("artifacts/data_report")
    vocabulary = Subpath("artifacts/vocabulary")
    tokens = Subpath("artifacts/tokens")
    model = Subpath("artifacts/model")
    training = Subpath("artifacts/training")
    lineage = Subpath("artifacts/training/lineage")
    checkpoints = Subpath("artifacts/training/checkpoints")
    pretrain_metrics = Subpath("artifacts/pretrain.json")
    evaluation = Subpath("artifacts/evaluation")
    receipt = Subpath("artifacts/registered.json")
    code = Subpath("artifacts/code")
    # Outside the outputs, which DVC deletes before it runs a stage.
    state = Subpath(".capsight")
    work = Subpath(".capsight/work")
    unrecorded = Subpath(".capsight/unrecorded")
    cache = Subpath(".capsight/cache")
    # Shared by all the workspace's runs.
    runs = Subpath(".capsight/runs", "home")
    preparing = Subpath(".capsight/preparing", "home")
    interrupted = Subpath(".capsight/interrupted", "home")
    shared_cache = Subpath(".capsight/cache", "home")

    @classmethod
    def around(cls, folder: Path) -> "WorkspacePaths | None":
        start = folder.resolve()
        roots = (
            candidate
            for candidate in (start, *start.parents)
            if (candidate / cls.pipeline).is_file()
        )
        return next((cls(root) for root in roots if (root / cls.params).is_file()), None)

    @classmethod
    def find(cls, folder: Path) -> "WorkspacePaths":
        if found := cls.around(folder):
            return found
        raise CapsightError(
            f"{folder.resolve()} is not in a workspace: there is no dvc.yaml and params.yaml here "
            "or above. Change to one, or make one with `capsight init`."
        )

    @classmethod
    def of_this_stage(cls) -> "WorkspacePaths":
        if run := os.environ.get(RUN_FOLDER):
            return cls(cls.find(Path()).root, Path(run).parents[len(cls.work.parts)], Path(run))
        dvc_root = os.environ.get("DVC_ROOT")
        return cls(cls.find(Path()).root, cls.find(Path(dvc_root)).root if dvc_root else None)

    @property
    def home(self) -> Path:
        return self.original or self.root

    @property
    def store(self) -> StoreAddress:
        return StoreAddress(self.home)

    def lock_file(self, name: str) -> Path:
        """A lock that all the workspace's runs share."""
        return self.home / WorkspacePaths.state / "locks" / name

    def task_metrics(self, task: str) -> Path:
        return self.evaluation / f"{task}.json"

    def prefect_environment(self) -> dict[str, str]:
        """Prefect's variables for the embedded server, and its clients."""
        (folder := self.state / "prefect").mkdir(parents=True, exist_ok=True)
        database = sqlite_uri(folder / "prefect.db", "sqlite+aiosqlite")
        connection = {"PREFECT_SERVER_DATABASE_CONNECTION_URL": database}
        return {"PREFECT_HOME": str(folder)} | (connection if "%" in database else {})


def cache_folder(paths: WorkspacePaths | None, given: str | os.PathLike[str] | None) -> Path:
    return Path(given or (paths.cache if paths else user_cache()))


def feature_folders(
    paths: WorkspacePaths | None, given: str | os.PathLike[str] | None = None
) -> list[Path]:
    """The folders of the feature cache. A workspace has one too, which several hosts fill."""
    if given:
        return [Path(given) / "features"]
    return [user_features(), *([paths.shared_cache / "features"] if paths else [])]
