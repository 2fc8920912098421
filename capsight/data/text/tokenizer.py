"""The SentencePiece tokenizer: training it, storing it and using it."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from capsight.config.schema import AccentRule, VocabularyConfig
from capsight.config.tokens import END, SPECIAL_PIECES, START, UNKNOWN
from capsight.data.text.normalization import mirror_caption, normalize_caption
from capsight.errors import CapsightError
from capsight.utils.files import read_bytes, read_versioned, write_atomically

FORMAT_VERSION = 1
MODEL_FILE, _SETTINGS = "tokenizer.model", "tokenizer.json"
_LONGEST_WORD, _MOST_WORDS = 1000, 250_000


class Tokenizer:
    """A SentencePiece model. Its special tokens have the ids of `config.tokens`."""

    def __init__(self, model: bytes, strip_accents: AccentRule) -> None:
        self.model_file = model
        self._pieces = SentencePieceProcessor(model_proto=model)
        self.strip_accents = strip_accents

    def __len__(self) -> int:
        return self._pieces.get_piece_size()

    def normalize(self, caption: str) -> str:
        return normalize_caption(caption, self.strip_accents)

    def encode(self, caption: str, max_length: int) -> list[int]:
        """Start token, text, end token. A long caption is cut before its end token."""
        return [START, *self._pieces.encode(self.normalize(caption))[: max_length - 2], END]

    def encode_prompt(self, prompt: str) -> list[int]:
        tokens = self._pieces.encode(self.normalize(prompt))
        if UNKNOWN in tokens:
            raise CapsightError(
                f"The prompt {prompt!r} has characters that were in no training caption. Reword it."
            )
        return tokens

    def piece(self, token: int) -> str:
        """A token as text, with a space before it if it begins a word."""
        return self._pieces.id_to_piece(token).replace("\u2581", " ")

    def decode(self, tokens: Sequence[int]) -> str:
        return self._pieces.decode(list(tokens))

    def files(self) -> dict[str, bytes]:
        settings = {"format_version": FORMAT_VERSION, "strip_accents": self.strip_accents}
        return {
            MODEL_FILE: self.model_file,
            _SETTINGS: f"{json.dumps(settings, indent=2)}\n".encode(),
        }

    def save(self, folder: Path) -> None:
        for name, content in self.files().items():
            write_atomically(folder / name, content)

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        settings = read_versioned(folder / _SETTINGS, FORMAT_VERSION, "strip_accents")
        return cls.from_model_file(folder / MODEL_FILE, settings["strip_accents"])

    @classmethod
    def from_model_file(cls, path: Path, strip_accents: AccentRule) -> "Tokenizer":
        try:
            tokenizer = cls(read_bytes(path), strip_accents)
            first_pieces = tuple(map(tokenizer._pieces.id_to_piece, range(len(SPECIAL_PIECES))))
        except (RuntimeError, IndexError) as error:
            raise CapsightError(f"{path}: not a SentencePiece model. Check the file.") from error
        if first_pieces != SPECIAL_PIECES:
            raise CapsightError(
                f"{path}: its first pieces are {first_pieces}, not {SPECIAL_PIECES}. "
                "Give the tokenizer that the model was trained with."
            )
        return tokenizer


def _word_counts(captions: Iterable[str], rule: AccentRule) -> Counter[str]:
    """BPE never crosses a space, so it learns from word counts, however large the corpus."""
    words: Counter[str] = Counter()
    for caption in captions:
        words.update(word[:_LONGEST_WORD] for word in normalize_caption(caption, rule).split())
        if len(words) > 2 * _MOST_WORDS:
            # Rare words go, but their characters must stay spellable.
            characters = set().union(*words)
            words = Counter(dict(words.most_common(_MOST_WORDS))) | Counter(characters)
    # A flip can put the other side's word into a caption; it must be spellable.
    words.update(mirror_caption(word) for word in list(words) if mirror_caption(word) not in words)
    return words


def largest_tokenizer(captions: Iterable[str], config: VocabularyConfig) -> "Tokenizer":
    """A tokenizer as near to `config.pieces` as the captions allow, from below or above."""
    words = _word_counts(captions, config.strip_accents) or Counter("a")
    needed = len(set().union(*words)) + len(SPECIAL_PIECES) + 1
    return _train(words, config.model_copy(update={"pieces": max(config.pieces, needed)}), 0)


def train_tokenizer(captions: Iterable[str], config: VocabularyConfig) -> "Tokenizer":
    words = _word_counts(captions, config.strip_accents)
    tokenizer = _train(words, config, unused_pieces=0)
    shortfall = config.pieces - len(tokenizer)
    if shortfall and not config.pad:
        raise CapsightError(
            f"vocabulary.pieces is {config.pieces}, but the training captions yield only "
            f"{len(tokenizer)} pieces. Set vocabulary.pieces to {len(tokenizer)} or less, "
            "or set vocabulary.pad to true."
        )
    return _train(words, config, shortfall) if shortfall else tokenizer


def _train(words: Counter[str], config: VocabularyConfig, unused_pieces: int) -> "Tokenizer":
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=(f"{word}\t{count}" for word, count in sorted(words.items())),
            input_format="tsv",
            model_writer=model,
            model_type="bpe",
            vocab_size=config.pieces,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            bos_id=-1,
            eos_id=-1,
            control_symbols=[*SPECIAL_PIECES[1:], *(f"[UNUSED{i}]" for i in range(unused_pieces))],
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        needed = re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
        if not needed:
            raise CapsightError(f"No vocabulary can be made of these captions: {error}") from error
        raise CapsightError(
            f"vocabulary.pieces is {config.pieces}, too small to hold every character of the "
            f"training captions. Set it to {needed[1]} or more."
        ) from error
    return Tokenizer(model.getvalue(), config.strip_accents)
