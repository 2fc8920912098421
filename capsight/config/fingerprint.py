"""The one way in which settings enter a hash.

A key at its default is left out, so a key that is added later changes no stored hash. The keys in
`hashed_defaults.json` are older than that rule; that file must never change.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

_HASHED_DEFAULTS = json.loads(Path(__file__).with_name("hashed_defaults.json").read_bytes())
_EARLIER_DEFAULTS = {("RetrievalTask", "step_limit"): 2}
"""A hash leaves out the default that a key first had, so that stopped runs are found again."""


def fingerprint(section: BaseModel, *ignored: str, old_defaults: bool = True) -> str:
    """As JSON, without the dotted keys in `ignored`. A run's state never hashed any default."""
    kept = _HASHED_DEFAULTS if old_defaults else {}

    def left_out(value: Any, prefix: str) -> dict[str, Any]:
        if isinstance(value, Mapping):
            return {key: left_out(item, f"{prefix}{key}.") for key, item in value.items()}
        found: dict[str, Any] = {}
        for key, field in type(value).model_fields.items() if isinstance(value, BaseModel) else ():
            own, is_kept = getattr(value, key), key in kept.get(type(value).__name__, "").split()
            default = _EARLIER_DEFAULTS.get((type(value).__name__, key), field.default)
            is_out = prefix + key in ignored or (own == default and not is_kept)
            found[key] = is_out or left_out(own, f"{prefix}{key}.")
        return found

    return section.model_dump_json(exclude=left_out(section, ""))
