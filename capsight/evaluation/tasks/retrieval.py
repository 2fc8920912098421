"""Finding an image's captions and a caption's image, by embeddings, or else by likelihood."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from capsight.config.sections.tasks import RetrievalTask
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.evaluator import Baseline, Metrics, Step, Task
from capsight.evaluation.features import embedding_batches
from capsight.evaluation.metrics.recalls import RANKS, embedding_recalls, summary
from capsight.evaluation.search_samples import write_search_samples
from capsight.evaluation.tasks.loss import row_annotations
from capsight.inference.bundle import Bundle
from capsight.inference.texts import cut_texts, text_embeddings

_MANY_PAIRS = 100_000
# Likelihoods nearer than this differ by rounding alone.
_TIE = 1e-4


class Retrieval(Task[Tensor]):
    def __init__(self, config: RetrievalTask, context: EvalContext) -> None:
        self._part, self._context = TaskData(config, context).require("captions").scored, context

    def unsuited(self, bundle: Bundle) -> str:
        can_rank = bundle.tokenizer and bundle.family.offers("generate")
        return "" if can_rank else bundle.family.lacks("encode_text")

    def baseline(self, bundle: Bundle) -> Baseline:
        counts = [len(self._part.shards.value(row, "captions")) for row in self._part.rows]
        owners = torch.repeat_interleave(torch.tensor(counts))
        # Every score is a tie, and ties count by their chance.
        tied = embedding_recalls(torch.ones(len(counts), 1), torch.ones(len(owners), 1), owners)
        return Baseline("ranking at random", tied["mean_recall"])

    def steps(self, model: Bundle) -> Iterator[Step[Tensor]]:
        if model.family.offers("encode_text"):
            return map(Step, embedding_batches(model, self._part, self._context))
        return self._likelihoods(model)

    def _likelihoods(self, model: Bundle) -> Iterator[Step[Tensor]]:
        part, device = self._part, self._context.hardware.device
        network = model.network.place(device)
        annotations = [
            annotation
            for row in part.rows
            for annotation in row_annotations(model, part.shards, row)
        ]
        score = model.family.likelihood_scorer(annotations)
        if (pairs := len(part.rows) * len(annotations)) > _MANY_PAIRS:
            self._context.report(
                f"A captioner ranks by likelihood, so retrieval decodes {pairs:,} pairs of an "
                "image and a caption. For fewer, set this task's step_limit."
            )
        for _, images in self._context.batches(part, model.preprocessing):
            yield from (Step(score(one_map).cpu()) for one_map in network.features(images).map)

    def reduce(self, model: Bundle, outputs: list[Tensor], folder: Path | None) -> Metrics:
        part, report = self._part, self._context.report
        captions = [part.shards.value(row, "captions") for row in part.rows]
        owners = torch.repeat_interleave(torch.tensor(list(map(len, captions))))
        if model.family.lacks("encode_text"):
            return recalls(torch.stack(outputs), owners)
        strings = [text for caption in captions for text in caption]
        images, texts = torch.cat(outputs), text_embeddings(model, strings, self._context.features)
        if folder:
            write_search_samples(part, strings, images, texts, owners, folder)
            if warning := cut_texts(model, strings, "captions"):
                report(f"warning: {warning}")
            if len(part.rows) < len(part.shards):
                report(
                    f"warning: retrieval is on {len(part.rows):,} of {len(part.shards):,} "
                    "images. For all, set its step_limit to null."
                )
        return embedding_recalls(images, texts, owners)


def recalls(likelihoods: Tensor, owners: Tensor) -> Metrics:
    """Recalls from (images, captions), and each caption's image. A tie counts against the model."""
    is_match = owners == torch.arange(len(likelihoods))[:, None]
    # Less each caption's likelihood over all images, or short and common ones would always win.
    scores = likelihoods.double() - likelihoods.double().logsumexp(dim=0)
    matching = scores.masked_fill(~is_match, -torch.inf)
    ahead = [
        (~(scores < matching.amax(dim, keepdim=True) - _TIE) & ~is_match).sum(dim) for dim in (1, 0)
    ]
    by_image, by_text = (count[:, None] < torch.tensor(RANKS) for count in ahead)
    return summary(by_image, by_text, owners)
