"""Turns the training captions into token ids."""

from capsight.config.schema import Config
from capsight.data.shards import Shards
from capsight.data.text.token_shards import tokenize
from capsight.data.text.tokenizer import Tokenizer
from capsight.steps import leave_empty
from capsight.workspace import paths as layout


def run(config: Config) -> None:
    if Shards(layout.PREPARED, "train").kind != "captions":
        leave_empty(layout.TOKENS)
        return
    tokenizer = Tokenizer.load(layout.VOCABULARY)
    tokenize(layout.PREPARED, tokenizer, config.tokenize.max_length, layout.TOKENS)
