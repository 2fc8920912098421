"""The flags that say how to read a dataset."""

from argparse import Namespace
from typing import Any

_KEYS = ("images", "format", "encoding", "image_column", "caption_column", "split_column")


def source_overrides(arguments: Namespace) -> dict[str, Any]:
    return {f"data.{key}": getattr(arguments, key) for key in _KEYS if getattr(arguments, key)}
