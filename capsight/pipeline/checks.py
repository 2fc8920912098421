"""Quick checks of what later stages need, so that a mistake shows before any long work."""

from pathlib import Path

from capsight.config.schema import Config
from capsight.config.sections.data import CORRECTIONS, DataConfig, is_url
from capsight.errors import CapsightError
from capsight.models.backbones.catalog import check_backbone
from capsight.pipeline.paths import WorkspacePaths
from capsight.plugins import OBJECTIVES
from capsight.tracking.address import is_registry_address
from capsight.utils.signed_urls import signed


def check_run(paths: WorkspacePaths, config: Config) -> None:
    check_source(paths.root, config)
    check_training_and_evaluation(paths.root, config)
    paths.store.check()


def check_source(root: Path, config: Config) -> None:
    _require(root, config, "data.path", config.data.path)
    if config.data.images:
        _require(root, config, "data.images", config.data.images)


def corrections_file(paths: WorkspacePaths, data: DataConfig) -> Path | None:
    """The corrections file. Only the default one may be absent."""
    path = paths.home / Path(data.corrections).expanduser()
    if not path.is_file() and data.corrections != CORRECTIONS:
        raise CapsightError(
            f"{WorkspacePaths.params}: data.corrections is {data.corrections}, which is not a "
            f"file. Give an absolute path, or one relative to {paths.home}."
        )
    return path if path.is_file() else None


def check_objective(config: Config, kind: str | None = None) -> None:
    """`kind` is the source's, if that is known."""
    if not (config.model.is_default_objective and kind in (None, "captions")):
        name = config.model.objective
        OBJECTIVES.load(name).check_data(name, config.data, kind)


def check_training_and_evaluation(root: Path, config: Config) -> None:
    for name, task in config.evaluate.items():
        _require(root, config, f"evaluate.{name}.data", task.data)
    for name, task in config.train.checks.tasks.items():
        _require(root, config, f"train.checks.tasks.{name}.data", task.data)
    if config.vocabulary.reuse:
        _require(root, config, "vocabulary.reuse.path", config.vocabulary.reuse.path)
    if config.start_from and not is_registry_address(config.start_from.path):
        _require(root, config, "start_from.path", config.start_from.path)
    check_backbone(config.model.backbone)


def check_apart(root: Path, key: str, data: Path) -> None:
    if root.resolve().is_relative_to(data.resolve()):
        raise CapsightError(
            f"{key} is {data}, which holds the workspace, so every run would change its own "
            "input. Make the workspace beside that folder, or keep the data in a folder inside it."
        )


def _require(root: Path, config: Config, key: str, location: str) -> None:
    if is_url(location):
        if key.startswith("evaluate.") and signed(location) != location:
            raise CapsightError(
                f"{key} needs a signature, which DVC would record in dvc.lock. Download that data, "
                "and give its folder."
            )
        return
    path = Path(location)
    check_apart(root, key, root / path)
    made_by_a_stage = path == WorkspacePaths.prepared or (
        config.generate
        and path in (WorkspacePaths.scenes / "captioned", WorkspacePaths.scenes / "labelled")
    )
    if not made_by_a_stage and not (root / path).exists():
        remedy = f"Give an absolute path, or one relative to {root}."
        if "\\" in location:
            remedy = "Write it with forward slashes."
        elif "{" in location or "*" in location:
            remedy = "DVC cannot watch a pattern: give its folder here, and the rest in `files`."
        raise CapsightError(
            f"{WorkspacePaths.params}: {key} is {location}, which does not exist. {remedy}"
        )
