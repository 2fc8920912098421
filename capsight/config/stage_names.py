"""The names of the pipeline's stages, spelled once."""

from enum import StrEnum, auto


class Stage(StrEnum):
    """A stage's name. `pipeline/stages.py` says what each stage reads and writes."""

    CODE = auto()
    GENERATE = auto()
    SURVEY = auto()
    PREPARE = auto()
    VOCABULARY = auto()
    TOKENIZE = auto()
    PRETRAIN = auto()
    EVALUATE = auto()
    REGISTER = auto()

    def of_task(self, task: str) -> str:
        """DVC's name for this stage's copy for one task."""
        return f"{self}@{task}"
