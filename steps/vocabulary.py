"""Learns the SentencePiece vocabulary from the training split alone, or takes a ready one."""

from capsight.config.schema import Config
from capsight.data.shards import Shards
from capsight.steps import report
from capsight.steps.starting import choose_tokenizer
from capsight.workspace import layout


def run(config: Config) -> None:
    shards = Shards(layout.PREPARED, "train").column_by_shard("captions")
    captions = (caption for shard in shards for image in shard for caption in image)
    tokenizer = choose_tokenizer(config, captions)
    tokenizer.save(layout.VOCABULARY)
    report(f"{len(tokenizer)} pieces")
