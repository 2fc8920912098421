"""The one way in which settings enter a hash."""

from typing import Any

from pydantic import BaseModel

from capsight.config.documents import apply_overrides


def fingerprint(section: BaseModel, *ignored: str) -> str:
    """The settings as JSON, without the dotted keys in `ignored`."""
    excluded: dict[str, Any] = {}
    apply_overrides(excluded, dict.fromkeys(ignored, True))
    return section.model_dump_json(exclude=excluded)
