"""All that is needed to build a network again."""

from typing import Literal

from capsight.config.base import Section
from capsight.config.sections.model import ModelConfig


class Architecture(Section):
    model: ModelConfig
    vocabulary_size: int
    """The number of pieces or classes. 1 for a head with neither, and 0 for no head."""
    max_length: int
    image_size: int

    pooling: Literal["mean", "own"] = "mean"
    """Published weights keep their own. Any others have their feature map averaged."""
