"""Finding an image's captions and a caption's image, by the likelihood of each pair."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from capsight.evaluation.context import EvalContext, Part
from capsight.evaluation.evaluator import Metrics, Step, Task
from capsight.evaluation.metrics.bootstrap import mean_with_interval
from capsight.evaluation.tasks.loss import annotations
from capsight.inference.bundle import Bundle
from capsight.models.likelihood import log_likelihoods
from capsight.models.targets import make_targets

_CAPTIONS_AT_A_TIME = 256
# Likelihoods nearer than this differ by rounding alone.
_TIE = 1e-4


class Retrieval(Task[Tensor]):
    def __init__(self, part: Part, context: EvalContext) -> None:
        self._part, self._context = part, context

    def unsuited(self, bundle: Bundle) -> str:
        writes = bundle.tokenizer and bundle.network.architecture.model.writes_captions
        return "" if writes else "it writes no captions"

    def steps(self, model: Bundle) -> Iterator[Step[Tensor]]:
        part, device = self._part, self._context.hardware.device
        network = model.network.place(device)
        notes = [note for row in part.rows for note in annotations(model, part.shards, row)]
        groups = [
            make_targets(network.architecture, notes[start : start + _CAPTIONS_AT_A_TIME]).to(
                device
            )
            for start in range(0, len(notes), _CAPTIONS_AT_A_TIME)
        ]
        image_pass = self._context.image_pass(model.preprocessing)
        for _, images in image_pass.batches(part.shards.image, part.rows, part.split):
            for feature_map in network.backbone(images):
                yield Step(
                    torch.cat([log_likelihoods(network, feature_map, g) for g in groups]).cpu()
                )

    def reduce(self, model: Bundle, outputs: list[Tensor], folder: Path | None) -> Metrics:
        counts = [len(self._part.shards.value(row, "captions")) for row in self._part.rows]
        return recalls(torch.stack(outputs), torch.repeat_interleave(torch.tensor(counts)))


def recalls(likelihoods: Tensor, owners: Tensor) -> Metrics:
    """From (images, captions), and each caption's image. A tie counts against the model."""
    is_own = owners == torch.arange(len(likelihoods))[:, None]
    # Less each caption's likelihood over all images, or short and common ones would always win.
    scores = likelihoods.double() - likelihoods.double().logsumexp(dim=0)
    own = scores.masked_fill(~is_own, -torch.inf)
    metrics = {"images": float(len(scores))}
    for name, dim in (("image_to_text", 1), ("text_to_image", 0)):
        ahead = (~(scores < own.amax(dim, keepdim=True) - _TIE) & ~is_own).sum(dim)
        for k in (1, 5, 10):
            metrics |= mean_with_interval(f"{name}_r{k}", (ahead < k).numpy())
    return metrics
