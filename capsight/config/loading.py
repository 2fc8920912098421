"""Resolves layered settings: defaults, presets, params.yaml and overrides."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from capsight.config.documents import apply_overrides, flatten, read_document
from capsight.config.exclusive_keys import displaced
from capsight.config.migration import FORMAT_VERSION, VERSION_KEY, migrated, with_current_keys
from capsight.config.original import from_original_file, is_original
from capsight.config.preset_files import PUBLISHED_RECIPE, preset_overrides
from capsight.config.schema import Config
from capsight.config.validation import validate_as
from capsight.errors import CapsightError


def merged(base: Config, *layers: Mapping[str, Any]) -> dict[str, Any]:
    """The layers as one set of dotted keys, with what each of them displaces."""
    document, changes = base.model_dump(mode="json"), dict[str, Any]()
    for given in map(with_current_keys, layers):
        layer = displaced(given, flatten(document)) | given
        apply_overrides(document, layer)
        # In the order of their last change, which matters where one key holds another.
        changes = {key: value for key, value in changes.items() if key not in layer} | layer
    return changes | _guards(base, document)


def _guards(base: Config, document: Mapping[str, Any]) -> dict[str, Any]:
    """Tasks that become general knowledge, as checks for the interpolation to heed.

    They are copied since the stage `pretrain` depends on `train`, and not on `evaluate`.
    """
    tasks, train = document.get("evaluate"), document.get("train")
    if not (isinstance(tasks, dict) and isinstance(train, dict) and train.get("interpolation")):
        return {}
    before = base.model_dump(mode="json")["evaluate"]
    general = {
        name: task
        for name, task in tasks.items()
        if isinstance(task, dict) and task.get("general_knowledge")
    }
    dropped = [name for name in before if before[name]["general_knowledge"] and name not in general]
    copies = {
        name: task_settings | {"split": None}
        for name, task_settings in general.items()
        if task_settings != before.get(name)
    }
    return flatten(dict.fromkeys(dropped) | copies, "train.checks.tasks.")


def resolve(base: Config, *layers: Mapping[str, Any], source: str | Path = "Override") -> Config:
    """Every route to a config ends here: init, a run, a sweep's trial, a flow, the API."""
    document = base.model_dump(mode="json")
    apply_overrides(document, merged(base, *layers))
    return validate_as(Config, document, source)


def config_from_presets(presets: Iterable[str], *overrides: Mapping[str, Any]) -> Config:
    layers = (preset_overrides(name, not place) for place, name in enumerate(presets))
    return resolve(Config(), *layers, *overrides, source="--set")


def file_overrides(path: Path, is_first: bool = True) -> dict[str, Any]:
    """What a params.yaml, or an original VirTex config, sets: checked, and as dotted keys.

    A params.yaml that follows a preset changes only the keys that it has.
    """
    document = read_document(path, keep_comments=True)
    if is_original(document):
        overrides = preset_overrides(PUBLISHED_RECIPE) | from_original_file(path)
        resolve(Config(), overrides, source=path)
        return overrides
    tasks = validate_as(Config, migrated(document, path), path).evaluate
    if not is_first:
        return flatten(migrated(read_document(path) | {VERSION_KEY: FORMAT_VERSION}, path))
    absent = {f"evaluate.{name}": None for name in Config().evaluate if name not in tasks}
    return absent | flatten(migrated(read_document(path), path))


def load_config(
    path: Path, overrides: Mapping[str, Any] | None = None, text: str | None = None
) -> Config:
    """`text` is the file's, if it has been read already."""
    document = read_document(path, keep_comments=True, text=text)
    if is_original(document):
        raise CapsightError(
            f"{path}: this is an original VirTex config, whose keys DVC's stages do not know. "
            "Make a workspace from it with `capsight init DIR --config FILE`."
        )
    config = validate_as(Config, migrated(document, path), path)
    return resolve(config, overrides) if overrides else config
