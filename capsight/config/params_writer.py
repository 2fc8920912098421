"""Writes a workspace's params.yaml: the settings that matter for its model, with comments."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from capsight.config.documents import dump_yaml
from capsight.config.migration import FORMAT_VERSION, VERSION_KEY
from capsight.config.schema import Config
from capsight.config.sections.tasks import TaskConfig
from capsight.plugins import TASKS

_HEADER = f"""\
# A key that is not here has its default. The manual's page Parameters lists them all.
# Change a value here, or for one run with `capsight run --set KEY=VALUE`.
{VERSION_KEY}: {FORMAT_VERSION}
"""
SECTIONS = (
    *("data", "train", "optimizer", "model", "images", "evaluate", "promotion", "registry"),
    *("runtime", "start_from", "vocabulary", "tokenize", "generate"),
)
"""The file's order. Every section is written, since DVC fails on a missing one."""
_ALWAYS_SHOWN = (
    *("data.path", "train.steps", "train.batch_size", "optimizer.lr", "model.objective"),
    *("model.backbone.name", "images.resolution", "registry.name", "promotion.regression"),
    *("runtime.devices", "evaluate"),
)
_COMMENT_COLUMN, _DEEPEST_BLOCK = 32, 2


def render_params(config: Config, chosen: Iterable[str] = ()) -> str:
    """Shows what differs from the defaults, the commonest keys, and the dotted keys `chosen`."""
    document = _section(config, "", {*_ALWAYS_SHOWN, *chosen})
    return _HEADER + dump_yaml(document)


def _section(section: BaseModel, prefix: str, shown: set[str]) -> CommentedMap:
    block, fields = CommentedMap(), type(section).model_fields
    is_inline = prefix.count(".") > _DEEPEST_BLOCK or prefix.startswith("evaluate.")
    for key in fields if prefix else SECTIONS:
        value = _value(getattr(section, key), f"{prefix}{key}.", shown)
        is_default = getattr(section, key) == fields[key].default
        has_shown_keys = isinstance(value, CommentedMap) and value
        if is_default and prefix and prefix + key not in shown and not has_shown_keys:
            continue
        block[key] = value
        if prefix and not is_inline and (description := fields[key].description):
            block.yaml_add_eol_comment(description, key, column=_COMMENT_COLUMN)
    if is_inline:
        block.fa.set_flow_style()
    return block


def _value(value: Any, prefix: str, shown: set[str]) -> Any:
    if isinstance(value, TaskConfig):
        # dvc.yaml reads `data`. A plug-in's settings are in no manual, so all are written.
        added = type(value).model_fields.keys() - TaskConfig.model_fields.keys()
        keys = ["kind", "data", *(added if TASKS.package_of(value.kind) else ())]
        return _section(value, prefix, shown | {prefix + key for key in keys})
    if isinstance(value, BaseModel):
        return _section(value, prefix, shown)
    if isinstance(value, dict):
        return {key: _value(item, f"{prefix}{key}.", shown) for key, item in value.items()}
    if isinstance(value, tuple):
        (items := CommentedSeq(value)).fa.set_flow_style()
        return items
    return value
