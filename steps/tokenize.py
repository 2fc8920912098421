"""Turns the training captions into token ids."""

from capsight.data.text.tokenizer import MODEL_FILE, Tokenizer
from capsight.data.token_shards import tokenize
from capsight.pipeline.dvc.stage import StageRun
from capsight.steps import leave_empty


def run(stage: StageRun) -> None:
    paths, config = stage.paths, stage.config
    if not (paths.vocabulary / MODEL_FILE).exists():
        leave_empty(paths.tokens)
        return
    tokenizer = Tokenizer.load(paths.vocabulary)
    tokenize(paths.prepared, tokenizer, config.tokenize.max_length, paths.tokens)
