"""Turns the training captions into token ids."""

from capsight.config.schema import Config
from capsight.data.tokenizer import Tokenizer
from capsight.data.tokenizing import tokenize
from capsight.workspace import layout


def run(config: Config) -> None:
    tokenizer = Tokenizer.load(layout.VOCABULARY)
    tokenize(layout.PREPARED, tokenizer, config.tokenize.max_length, layout.TOKENS)
