"""Writes a config out in full, as a commented params.yaml."""

from typing import Any

from pydantic import BaseModel
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from capsight.config.documents import dump_yaml
from capsight.config.params_layout import FOLDED, HEADER, laid_out
from capsight.config.schema import Config

_COMMENT_COLUMN = 32


def render_params(config: Config) -> str:
    """Every key is written, because DVC tracks and overrides only what is in the file."""
    blocks = [HEADER]
    for key, _ in laid_out(Config):
        section = dump_yaml({key: _commented(getattr(config, key), 1)})
        blocks.append(f"# {Config.model_fields[key].description}\n{section}")
    return "\n".join(blocks)


def _commented(value: Any, depth: int, is_folded: bool = False) -> Any:
    if isinstance(value, BaseModel):
        section = CommentedMap()
        for key, heading in laid_out(type(value)):
            field, own = type(value).model_fields[key], getattr(value, key)
            if field.exclude_if and field.exclude_if(own):
                continue
            folds = key in FOLDED and own == field.default
            section[key] = _commented(own, depth + 1, folds)
            if heading:
                section.yaml_set_comment_before_after_key(key, f"\n{heading}", indent=2 * depth)
            if field.description and not (is_folded or folds):
                section.yaml_add_eol_comment(field.description, key, column=_COMMENT_COLUMN)
        if is_folded:
            section.fa.set_flow_style()
        return section
    if isinstance(value, dict):
        return {key: _commented(item, depth + 1) for key, item in value.items()}
    if isinstance(value, tuple):
        items = CommentedSeq(value)
        items.fa.set_flow_style()
        return items
    return value
