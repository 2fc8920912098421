"""Captioned images in; an evaluated, registered and traceable vision backbone out."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from capsight.errors import CapsightError, Paused, ResourceError, TransientError

if TYPE_CHECKING:
    from capsight.api.workspace import Workspace
    from capsight.inference.model import Model

__version__ = "0.1.0"
__all__ = [
    "CapsightError",
    "Paused",
    "ResourceError",
    "TransientError",
    "Workspace",
    "__version__",
    "load",
]


def load(model: str | os.PathLike[str], *, device: str = "auto") -> Model:
    """Open a bundle, a version's folder, or an address such as ``models:/capsight@candidate``.

    ``device`` is ``auto`` (CUDA when present), ``cpu`` or ``cuda``.
    """
    from capsight.api.session import Session

    return Session.here().load(model, device=device)


def __getattr__(name: str) -> Any:
    """Imported late, so that `import capsight` and `capsight --help` wait for nothing."""
    if name == "Workspace":
        from capsight.api.workspace import Workspace

        return Workspace
    raise AttributeError(f"module 'capsight' has no attribute {name!r}")
