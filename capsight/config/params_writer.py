"""Writes a config out in full, as a commented params.yaml."""

from typing import Any

from pydantic import BaseModel
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from capsight.config.documents import dump_yaml
from capsight.config.schema import Config

_COMMENT_COLUMN = 32


def render_params(config: Config) -> str:
    """Every key is written, because DVC tracks and overrides only what is in the file."""
    blocks = []
    for key, field in Config.model_fields.items():
        heading = f"# {field.description}\n" if field.description else ""
        blocks.append(heading + dump_yaml({key: _commented(getattr(config, key))}))
    return "\n".join(blocks)


def _commented(value: Any) -> Any:
    if isinstance(value, BaseModel):
        section = CommentedMap()
        for key, field in type(value).model_fields.items():
            if field.exclude_if and field.exclude_if(getattr(value, key)):
                continue
            section[key] = _commented(getattr(value, key))
            if field.description:
                section.yaml_add_eol_comment(field.description, key, column=_COMMENT_COLUMN)
        return section
    if isinstance(value, dict):
        return {key: _commented(item) for key, item in value.items()}
    if isinstance(value, tuple):
        items = CommentedSeq(value)
        items.fa.set_flow_style()
        return items
    return value
