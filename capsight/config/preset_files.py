"""The presets: named differences from the defaults, one YAML file each."""

from pathlib import Path
from typing import Any

from capsight.config.documents import flatten, read_document
from capsight.errors import CapsightError, suggestion

_FOLDER = Path(__file__).parent / "presets"
PUBLISHED_RECIPE = "virtex"
PRESETS_FOR = {
    "captions": ["small"],
    "classes": ["small_supervised"],
    "objects": ["small", "multilabel_classification"],
}
"""The presets that suit each kind of dataset."""


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def preset_overrides(name: str, is_first: bool = False) -> dict[str, Any]:
    """A preset's values by dotted key, after those of the preset that it `extends`.

    An ablation that comes first has nothing to change, so it brings the recipe that it `ablates`.
    """
    if name not in preset_names():
        raise CapsightError(f"There is no preset {name}. {suggestion(name, preset_names())}")
    document = read_document(_FOLDER / f"{name}.yaml")
    recipe = document.pop("ablates", None)
    base = document.pop("extends", recipe if is_first else None)
    return (preset_overrides(base, is_first) if base else {}) | flatten(document)
