"""Captioned images in; an evaluated, registered and traceable vision backbone out."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from capsight.errors import CapsightError

if TYPE_CHECKING:
    from capsight.inference.model import Model

__version__ = "0.1.0"
__all__ = ["CapsightError", "__version__", "load"]


def load(model: str | os.PathLike[str], *, device: str = "auto") -> Model:
    """Open a bundle folder, or a registry address such as ``models:/capsight@candidate``.

    ``device`` is ``auto`` (CUDA when present), ``cpu`` or ``cuda``.
    """
    # Imported here, so that `import capsight` and `capsight --help` never wait for torch.
    from capsight.inference.model import Model
    from capsight.tracking.model_uri import open_bundle

    return Model(open_bundle(os.fspath(model)), device)
