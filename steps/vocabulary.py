"""Learns the SentencePiece vocabulary from the training split alone."""

from capsight.config.schema import Config
from capsight.data.shards import Shards
from capsight.data.tokenizer import train_tokenizer
from capsight.steps import report
from capsight.workspace import layout


def run(config: Config) -> None:
    shards = Shards(layout.PREPARED, "train").column_by_shard("captions")
    captions = (caption for shard in shards for image in shard for caption in image)
    tokenizer = train_tokenizer(captions, config.vocabulary)
    tokenizer.save(layout.VOCABULARY)
    report(f"{len(tokenizer)} pieces")
