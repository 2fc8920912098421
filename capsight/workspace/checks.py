"""Quick checks of what later stages need, so that a mistake shows before any long work."""

from pathlib import Path

from capsight.config.schema import Config
from capsight.errors import CapsightError
from capsight.models.catalog import check_backbone_name
from capsight.workspace import layout


def check_source(root: Path, config: Config) -> None:
    _require(root, config, "data.path", config.data.path)


def check_training_and_evaluation(root: Path, config: Config) -> None:
    for name, task in config.evaluate.items():
        _require(root, config, f"evaluate.{name}.data", task.data)
    check_backbone_name(config.model.backbone.name)


def _require(root: Path, config: Config, key: str, location: str) -> None:
    path = Path(location)
    made_by_a_stage = path == layout.PREPARED or (
        config.generate and path in (layout.SCENES / "captioned", layout.SCENES / "labelled")
    )
    if not made_by_a_stage and not (root / path).exists():
        raise CapsightError(
            f"{layout.PARAMS}: {key} is {location}, which does not exist. "
            f"Give an absolute path, or one relative to {root}."
        )
