"""Turns the training captions into token ids."""

from capsight.data.shards import Shards
from capsight.data.text.token_shards import tokenize
from capsight.data.text.tokenizer import Tokenizer
from capsight.pipeline.dvc.stage import Stage
from capsight.steps import leave_empty


def run(stage: Stage) -> None:
    paths, config = stage.paths, stage.config
    if Shards(paths.prepared, "train").kind != "captions":
        leave_empty(paths.tokens)
        return
    tokenizer = Tokenizer.load(paths.vocabulary)
    tokenize(paths.prepared, tokenizer, config.tokenize.max_length, paths.tokens)
