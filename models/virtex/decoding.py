"""Batched beam search and nucleus sampling, with a key-value cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from capsight.config.tokens import END, MASK, START, UNKNOWN
from capsight.models.cuda_settings import cuda_kernels
from capsight.models.virtex.heads import TextHead
from capsight.models.virtex.packing import KeyValueCache


class Decoded(NamedTuple):
    tokens: list[int]
    """The tokens with the prompt; without the start and end tokens."""
    log_prob: float
    """Summed over the tokens that the model chose, the end token included."""


class _Stepper:
    """Feeds the forward decoder one token per hypothesis."""

    def __init__(self, head: TextHead, feature_map: Tensor, prefix: Sequence[int]) -> None:
        self._head = head
        self._memories = head.transformer.memorize(head.project(feature_map))
        self._position = 0
        self.cache = KeyValueCache(len(feature_map))
        for token in prefix[:-1]:
            self.log_probs_after(torch.full((len(feature_map),), token, device=feature_map.device))

    def log_probs_after(self, tokens: Tensor) -> Tensor:
        rows = self._head.embedding(tokens, torch.full_like(tokens, self._position))
        self._position += 1
        hidden = self._head.transformer(rows, self.cache, self._memories)
        return self._head.output(hidden).float().log_softmax(dim=-1)


def _forbid(log_probs: Tensor, previous: Tensor, must_end: bool) -> Tensor:
    """Rule out special tokens and repeats; at the length limit, all but the end token."""
    allowed = log_probs.scatter(1, previous[:, None], -torch.inf)
    allowed[:, [UNKNOWN, START, MASK]] = -torch.inf
    if must_end:
        allowed[:, END + 1 :] = -torch.inf
    return allowed


def _decoded(sequences: Tensor, scores: Tensor) -> list[Decoded]:
    results = zip(sequences.tolist(), scores.tolist(), strict=True)
    return [Decoded(tokens[1 : tokens.index(END, 1)], score) for tokens, score in results]


@torch.no_grad()
@cuda_kernels()
def beam_search(
    head: TextHead, feature_map: Tensor, beam_size: int, max_length: int, prompt: Sequence[int] = ()
) -> list[Decoded]:
    """Each image's best caption by summed log-probability, of at most `max_length` tokens."""
    images, device = len(feature_map), feature_map.device
    image_rows = torch.arange(images, device=device)
    prefix = [START, *prompt]
    stepper = _Stepper(head, feature_map, prefix)
    beams = torch.tensor(prefix, device=device).expand(images, 1, -1)
    scores = torch.zeros(images, 1, device=device)
    best = torch.full((images, max_length), END, device=device)
    best_scores = torch.full((images,), -torch.inf, device=device)

    for length in range(len(prefix) + 1, max_length + 1):
        previous = beams[:, :, -1].flatten()
        log_probs = _forbid(stepper.log_probs_after(previous), previous, length == max_length)
        vocabulary_size = log_probs.shape[1]
        candidates = (scores.reshape(-1, 1) + log_probs).view(images, -1)
        scores, picks = candidates.topk(min(beam_size, candidates.shape[1]))
        parents, tokens = picks // vocabulary_size, picks % vocabulary_size
        stepper.cache.keep((parents + image_rows[:, None] * beams.shape[1]).flatten())
        beams = torch.cat([beams[image_rows[:, None], parents], tokens[:, :, None]], dim=2)

        ended_scores, ended_beam = scores.masked_fill(tokens != END, -torch.inf).max(dim=1)
        ended = pad(beams[image_rows, ended_beam], (0, max_length - length), value=END)
        best = torch.where((ended_scores > best_scores)[:, None], ended, best)
        best_scores = torch.maximum(best_scores, ended_scores)
        scores = scores.masked_fill(tokens == END, -torch.inf)
        # Scores only fall, so steps taken for a slower batch mate cannot change a result.
        if (best_scores >= scores.amax(dim=1)).all():
            break

    return _decoded(best, best_scores)


@torch.no_grad()
@cuda_kernels()
def nucleus_sampling(
    head: TextHead,
    feature_map: Tensor,
    nucleus_size: float,
    max_length: int,
    seeds: Sequence[int],
    prompt: Sequence[int] = (),
) -> list[Decoded]:
    """One sampled caption per image. Each has its own seed, so batch mates do not matter."""
    images, device = len(feature_map), feature_map.device
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    draws = torch.stack([torch.rand(max_length, generator=g) for g in generators]).to(device)
    prefix = [START, *prompt]
    stepper = _Stepper(head, feature_map, prefix)
    sequences = torch.tensor(prefix, device=device).expand(images, -1)
    scores = torch.zeros(images, device=device)
    ended = torch.zeros(images, dtype=torch.bool, device=device)

    for length in range(len(prefix) + 1, max_length + 1):
        previous = sequences[:, -1]
        # Forbidden before the cut: after it, the nucleus might hold nothing else.
        log_probs = _forbid(stepper.log_probs_after(previous), previous, length == max_length)
        tokens = draw_from_nucleus(log_probs, nucleus_size, draws[:, length - 1])
        scores += log_probs.gather(1, tokens[:, None])[:, 0].masked_fill(ended, 0)
        sequences = torch.cat([sequences, tokens[:, None]], dim=1)
        ended |= tokens == END
        if ended.all():
            break
    return _decoded(sequences, scores)


def draw_from_nucleus(log_probs: Tensor, nucleus_size: float, uniform: Tensor) -> Tensor:
    """Draws from the fewest likeliest tokens whose probability reaches the nucleus size."""
    probabilities, tokens = log_probs.softmax(dim=1).sort(dim=1, descending=True, stable=True)
    likelier = probabilities.cumsum(dim=1) - probabilities
    cumulative = probabilities.masked_fill(likelier >= nucleus_size, 0).cumsum(dim=1)
    rank = (cumulative < uniform[:, None] * cumulative[:, -1:]).sum(dim=1, keepdim=True)
    return tokens.gather(1, rank)[:, 0]
