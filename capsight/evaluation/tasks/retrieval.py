"""Finding an image's captions and a caption's image, by the likelihood of each pair."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from capsight.config.sections.tasks import RetrievalTask
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.evaluator import Metrics, Step, Task
from capsight.evaluation.metrics.bootstrap import mean_with_interval
from capsight.evaluation.tasks.loss import annotations
from capsight.inference.bundle import Bundle
from capsight.models.hardware import to_device
from capsight.models.objectives.captioning import Captioning

_CAPTIONS_AT_A_TIME = 256
# Likelihoods nearer than this differ by rounding alone.
_TIE = 1e-4


class Retrieval(Task[Tensor]):
    def __init__(self, config: RetrievalTask, context: EvalContext) -> None:
        self._part, self._context = TaskData(config, context).require("captions").scored, context

    def unsuited(self, bundle: Bundle) -> str:
        writes = bundle.tokenizer and bundle.network.objective.writes_captions
        return "" if writes else "it writes no captions"

    def steps(self, model: Bundle) -> Iterator[Step[Tensor]]:
        part, device = self._part, self._context.hardware.device
        network = model.network.place(device)
        notes = [note for row in part.rows for note in annotations(model, part.shards, row)]
        objective, starts = (
            cast(Captioning, network.objective),
            range(0, len(notes), _CAPTIONS_AT_A_TIME),
        )
        groups = [
            objective.targets([notes[start : start + _CAPTIONS_AT_A_TIME]]) for start in starts
        ]
        groups = to_device(groups, device)
        for _, images in self._context.batches(part, model.preprocessing):
            for one_map in network.backbone(images):
                yield Step(
                    torch.cat(
                        [objective.log_likelihoods(network, one_map, g) for g in groups]
                    ).cpu()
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
