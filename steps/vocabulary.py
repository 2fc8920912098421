"""Learns the SentencePiece vocabulary from the training split alone, or takes a ready one."""

from capsight.data.shards import Shards
from capsight.pipeline.dvc.stage import StageRun
from capsight.pipeline.pinned import choose_tokenizer
from capsight.steps import leave_empty
from capsight.utils.terminal import report


def run(stage: StageRun) -> None:
    paths, config = stage.paths, stage.config
    train = Shards(paths.prepared, "train")
    if train.kind != "captions" or not config.model.needs_vocabulary:
        leave_empty(paths.vocabulary)
        return
    tokenizer = choose_tokenizer(paths, config.vocabulary, config.start_from, train.captions())
    tokenizer.save(paths.vocabulary)
    report(f"{len(tokenizer)} pieces")
