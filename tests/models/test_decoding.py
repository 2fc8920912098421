from itertools import pairwise, product

import pytest
import torch

from capsight.config.sections.model import HeadConfig
from capsight.config.tokens import END, START
from capsight.models.virtex.decoding import beam_search, draw_from_nucleus, nucleus_sampling
from capsight.models.virtex.heads import TextHead
from capsight.models.virtex.packing import pack

WORDS, MAX_LENGTH = (4, 5, 6), 6


@pytest.fixture(params=range(3))
def context(request):
    torch.manual_seed(request.param)
    config = HeadConfig(layers=2, width=16, heads=2, feedforward=32, init_std=0.7)
    head = TextHead(config, 8, 7, MAX_LENGTH).eval().requires_grad_(False)
    head.output.bias[END] = -3
    return head, torch.randn(6, 8, 2, 2)


def uncached_log_probs(head, feature_map, tokens):
    """After each of these tokens, by the training path."""
    layout = pack([len(tokens)])
    rows = head.embedding(torch.tensor(tokens), layout.positions)
    memories = head.transformer.memorize(head.project(feature_map[None]))
    return head.output(head.transformer(rows, layout, memories)).log_softmax(1)


def score(head, feature_map, words):
    log_probs = uncached_log_probs(head, feature_map, [START, *words])
    return sum(log_probs[i, token].item() for i, token in enumerate([*words, END]))


def test_a_wide_beam_equals_exhaustive_search(context):
    head, maps = context
    captions = [
        list(words)
        for length in range(MAX_LENGTH - 1)
        for words in product(WORDS, repeat=length)
        if all(a != b for a, b in pairwise(words))
    ]
    for feature_map, found in zip(maps, beam_search(head, maps, 64, MAX_LENGTH), strict=True):
        best = max(captions, key=lambda words: score(head, feature_map, words))
        assert found.tokens == best
        assert found.log_prob == pytest.approx(score(head, feature_map, best), abs=1e-4)


def test_a_beam_of_one_equals_uncached_greedy_search(context):
    head, maps = context
    for feature_map, found in zip(maps, beam_search(head, maps, 1, MAX_LENGTH), strict=True):
        tokens = [START]
        while tokens[-1] != END and len(tokens) < MAX_LENGTH - 1:
            log_probs = uncached_log_probs(head, feature_map, tokens)[-1]
            tokens.append(max({END, *WORDS} - {tokens[-1]}, key=lambda token: log_probs[token]))
        assert found.tokens == [token for token in tokens if token in WORDS]


def test_a_caption_does_not_depend_on_its_batch_mates(context):
    head, maps = context
    alone = [beam_search(head, one[None], 2, MAX_LENGTH)[0].tokens for one in maps]
    assert [found.tokens for found in beam_search(head, maps, 2, MAX_LENGTH)] == alone


def test_a_prompt_is_continued_by_the_best_ending(context):
    head, maps = context
    endings = [[], [4], [6], [4, 5], [4, 6], [6, 4], [6, 5]]
    found = beam_search(head, maps, 64, MAX_LENGTH, prompt=[4, 5])
    for feature_map, (tokens, _) in zip(maps, found, strict=True):
        assert tokens == max(
            ([4, 5, *e] for e in endings), key=lambda w: score(head, feature_map, w)
        )


def test_samples_are_seeded_per_image_and_scored_as_without_a_cache(context):
    head, maps = context
    together = nucleus_sampling(head, maps, 0.95, MAX_LENGTH, range(6))
    for seed, (feature_map, (tokens, log_prob)) in enumerate(zip(maps, together, strict=True)):
        assert (
            nucleus_sampling(head, feature_map[None], 0.95, MAX_LENGTH, [seed])[0].tokens == tokens
        )
        assert log_prob == pytest.approx(score(head, feature_map, tokens), abs=1e-4)
        assert set(tokens) <= set(WORDS)


def test_a_nucleus_of_one_forbidden_token_still_gives_a_caption(context):
    head, maps = context
    head.output.bias[5] = 100
    greedy = [found.tokens for found in beam_search(head, maps, 1, MAX_LENGTH)]
    sampled = nucleus_sampling(head, maps, 1e-6, MAX_LENGTH, range(6))
    assert [found.tokens for found in sampled] == greedy


def test_the_nucleus_is_the_smallest_set_that_reaches_its_size():
    log_probs = torch.tensor([0.15, 0.5, 0.0, 0.05, 0.3]).log().expand(800, -1)
    uniform = (torch.arange(800) + 0.5) / 800
    assert draw_from_nucleus(log_probs, 0.7, uniform).bincount().tolist() == [0, 500, 0, 0, 300]
    assert draw_from_nucleus(log_probs, 1.0, uniform).bincount().tolist() == [120, 400, 0, 40, 240]
