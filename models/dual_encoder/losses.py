"""CLIP's softmax loss and SigLIP's sigmoid loss, where an image may have several positives.

Where each image has one caption and no two are equal, they are open_clip's.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_IMAGES_AT_A_TIME = 1024
"""The block size, so that a whole validation split can be one batch."""


def _blocks(rows: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """The logits of some images with all captions, and which pairs are positives.

    A caption is a positive for every image that has an equal one in the batch.
    """
    ids, texts = rows["ids"], rows["texts"]
    first_equal = torch.searchsorted(ids.sort().values, ids)
    owners = torch.repeat_interleave(rows["counts"], output_size=len(ids))
    for start in range(0, len(rows["images"]), _IMAGES_AT_A_TIME):
        images = rows["images"][start : start + _IMAGES_AT_A_TIME]
        # With a line before and after, which take the captions of the other blocks' images.
        has = torch.zeros(len(images) + 2, len(ids), dtype=torch.bool, device=ids.device)
        lines = (owners - start).clamp(-1, len(images)) + 1
        # Assigning by index would wait for a GPU.
        has.view(-1).scatter_(0, lines * len(ids) + first_equal, True)
        yield images @ texts.T, has[1:-1, first_equal]


def softmax_loss(rows: Mapping[str, Tensor]) -> Tensor:
    """The mean of both directions' cross-entropies, with the target shared among the positives."""
    by_image, columns = [], []
    for logits, is_positive in _blocks(rows):
        positives = logits * is_positive
        by_image.append(logits.logsumexp(dim=1) - positives.sum(dim=1) / is_positive.sum(dim=1))
        columns.append((logits.logsumexp(dim=0), positives.sum(dim=0), is_positive.sum(dim=0)))
    totals, sums, counts = map(torch.stack, zip(*columns, strict=True))
    by_text = totals.logsumexp(dim=0) - sums.sum(dim=0) / counts.sum(dim=0)
    return (torch.cat(by_image).mean() + by_text.mean()) / 2


def sigmoid_loss(rows: Mapping[str, Tensor]) -> Tensor:
    """SigLIP's loss: summed over all pairs, and divided by the number of captions."""
    biases = rows["bias"].split(_IMAGES_AT_A_TIME)
    sums = [
        logsigmoid((logits + bias[:, None]) * (2 * is_positive - 1)).sum()
        for (logits, is_positive), bias in zip(_blocks(rows), biases, strict=True)
    ]
    return -torch.stack(sums).sum() / len(rows["texts"])
