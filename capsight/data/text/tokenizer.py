"""What every tokenizer offers. Its special tokens have the ids of `config.tokens`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from capsight.utils.files import write_atomically


class Tokenizer(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def normalize(self, caption: str) -> str: ...

    @abstractmethod
    def encode(self, caption: str, max_length: int) -> list[int]: ...

    @abstractmethod
    def encode_prompt(self, prompt: str) -> list[int]: ...

    @abstractmethod
    def piece(self, token: int) -> str: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """By name. Two tokenizers with equal files are the same."""

    def save(self, folder: Path) -> None:
        for name, content in self.files().items():
            write_atomically(folder / name, content)


def load_tokenizer(folder: Path) -> Tokenizer:
    from capsight.data.text.sentence_piece import SentencePiece

    return SentencePiece.load(folder)
