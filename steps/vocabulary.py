"""Learns the SentencePiece vocabulary from the training split alone, or takes a ready one."""

from capsight.config.schema import Config
from capsight.data.shards import Shards
from capsight.steps import leave_empty
from capsight.utils.terminal import report
from capsight.workspace import paths as layout
from capsight.workspace.pinned import choose_tokenizer


def run(config: Config) -> None:
    train = Shards(layout.PREPARED, "train")
    if train.kind != "captions":
        leave_empty(layout.VOCABULARY)
        return
    tokenizer = choose_tokenizer(config, train.captions())
    tokenizer.save(layout.VOCABULARY)
    report(f"{len(tokenizer)} pieces")
