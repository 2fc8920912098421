from dataclasses import replace

import numpy as np
import pytest
import torch

from capsight.config.sections.runtime import RuntimeConfig
from capsight.evaluation.context import Part
from capsight.training.distributed.world import World
from capsight.training.loading.batches import TrainingBatches
from capsight.training.loading.data_loader import prefetch
from support import Corpus, context, tiny_config

CPU, IMAGES = torch.device("cpu"), 48


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Corpus.in_shards_of(17, tmp_path_factory.mktemp("sharded"))


def batches(corpus, settings, steps, workers=0, world=(0, 1)):
    config = tiny_config(settings)
    build = TrainingBatches(
        corpus.bundle(config), corpus.stream(config), config.train, World(*world)
    )
    return list(prefetch(build, range(steps), workers, CPU))


def rows_of(batch):
    return [row for part in batch for row in part.rows]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    "pooling", [{}, {"train.length_bucketing": {"enabled": True, "batches": 3}}]
)
def test_each_image_comes_once_an_epoch_for_any_workers_and_ranks(corpus, pooling):
    settings = {"train.batch_size": 7, "train.micro_batch_size": 4, **pooling}
    alone = batches(corpus, settings, 21)
    rows = [row for batch in alone for row in rows_of(batch)]
    for epoch in range(3):
        assert sorted(rows[epoch * IMAGES :][:IMAGES]) == list(range(IMAGES))

    def pixels(parts):
        return torch.cat([part.inputs.values for part in parts])

    for workers, ranks in ((1, 1), (3, 1), (2, 3)):
        shares = [batches(corpus, settings, 21, workers, (r, ranks)) for r in range(ranks)]
        for whole, *found in zip(alone, *shares, strict=True):
            parts = [part for batch in found for part in batch]
            assert rows_of(parts) == rows_of(whole)
            assert torch.equal(pixels(parts), pixels(whole))


@pytest.mark.parametrize("single_caption", [False, True])
def test_a_pool_is_sorted_by_length_cut_and_shuffled(corpus, single_caption):
    # Without flips, since "left" and "right" need not be equally many pieces.
    fixed = {"images.train_transforms": ["global_resize", "normalize"], "train.batch_size": 4}
    pooling = {"train.length_bucketing": {"enabled": True, "batches": 6}}
    stream = corpus.stream(tiny_config(fixed | pooling | {"train.single_caption": single_caption}))
    examples = [stream.example(position) for position in range(2 * IMAGES)]
    for pool in (
        np.array([len(example.captions[0]) for example in examples]).reshape(-1, 6, 4).tolist()
    ):
        assert [n for batch in sorted(pool) for n in batch] == sorted(n for b in pool for n in b)
        assert pool != sorted(pool)
    drawn = {(example.row, tuple(example.captions[0])) for example in examples}
    assert (len(drawn) == IMAGES) == single_caption


@pytest.mark.parametrize("ranks", [1, 3, 12])
def test_evaluation_takes_each_row_once_in_order_at_its_splits_size(corpus, ranks):
    runtime, shards = RuntimeConfig(eval_batch_size=3, test_batch_size=2), corpus.shards("val")
    preprocessing = corpus.bundle().preprocessing
    for split, size in (("val", 3), ("test", 2)):
        made = (
            replace(context(None), runtime=runtime, world=World(r, ranks)) for r in range(ranks)
        )
        part = Part(shards, split, range(10))
        found = [batch for rank in made for batch in rank.batches(part, preprocessing)]
        assert [row for rows, _ in found for row in rows] == list(range(10))
        assert max(len(images) for _, images in found) == (size if ranks < 10 else 1)
