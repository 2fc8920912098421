"""Turns the training captions into token ids."""

from capsight.data.shards import Shards
from capsight.data.text.token_shards import tokenize
from capsight.data.text.tokenizer import load_tokenizer
from capsight.steps import leave_empty
from capsight.workspace.dvc.stage import Stage


def run(stage: Stage) -> None:
    paths, config = stage.paths, stage.config
    if Shards(paths.prepared, "train").kind != "captions":
        leave_empty(paths.tokens)
        return
    tokenizer = load_tokenizer(paths.vocabulary)
    tokenize(paths.prepared, tokenizer, config.tokenize.max_length, paths.tokens)
