"""Batched beam search with a key-value cache."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from capsight.config.tokens import END, MASK, START, UNKNOWN
from capsight.models.heads import TextHead
from capsight.models.layouts import KeyValueCache


class Decoded(NamedTuple):
    tokens: list[int]
    """Without the start and end tokens."""
    log_prob: float
    """Summed over the tokens and the end token."""


class _Stepper:
    """Feeds the forward decoder one token per hypothesis."""

    def __init__(self, head: TextHead, feature_map: Tensor) -> None:
        self._head = head
        self._memories = head.transformer.memorize(head.project(feature_map))
        self._position = 0
        self.cache = KeyValueCache(len(feature_map))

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


def _until_end(tokens: list[int]) -> list[int]:
    return tokens[1 : tokens.index(END, 1)]


@torch.no_grad()
def beam_search(
    head: TextHead, feature_map: Tensor, beam_size: int, max_length: int
) -> list[Decoded]:
    """Each image's best caption by summed log-probability, of at most `max_length` tokens."""
    images, device = len(feature_map), feature_map.device
    image_rows = torch.arange(images, device=device)
    stepper = _Stepper(head, feature_map)
    beams = torch.full((images, 1, 1), START, device=device)
    scores = torch.zeros(images, 1, device=device)
    best = torch.full((images, max_length), END, device=device)
    best_scores = torch.full((images,), -torch.inf, device=device)

    for length in range(2, max_length + 1):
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

    results = zip(best.tolist(), best_scores.tolist(), strict=True)
    return [Decoded(_until_end(tokens), score) for tokens, score in results]
