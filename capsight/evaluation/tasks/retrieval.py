"""Finding an image's captions and a caption's image, by embeddings, or else by likelihood."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from capsight.config.sections.tasks import RetrievalTask
from capsight.data.short_queries import short_queries
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.evaluator import Baseline, Metrics, Step, Task
from capsight.evaluation.features import embedding_batches
from capsight.evaluation.metrics.ndcg import shared_caption_ndcg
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
        part, self._has_short_queries = self._part, config.short_queries
        self._queries = short_queries(part.shards, part.rows, 2) if config.short_queries else {}

    def unsuited(self, bundle: Bundle) -> str:
        can_rank = bundle.tokenizer and bundle.family.offers("generate")
        return "" if can_rank else bundle.family.lacks("encode_text")

    def baseline(self, bundle: Bundle) -> Baseline:
        strings, owners = self._captions()
        # Every score is a tie, and ties count by their chance.
        tied = _by_embeddings(
            torch.ones(len(self._part.rows), 1), torch.ones(len(owners), 1), strings, owners
        )
        return Baseline("ranking at random", tied.get("ndcg10", tied["mean_recall"]))

    def _captions(self) -> tuple[list[str], Tensor]:
        """All captions, and each one's image."""
        captions = [self._part.shards.value(row, "captions") for row in self._part.rows]
        owners = torch.repeat_interleave(torch.tensor(list(map(len, captions))))
        return [text for texts in captions for text in texts], owners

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
        strings, owners = self._captions()
        if model.family.lacks("encode_text"):
            likelihoods = torch.stack(outputs)
            ndcg = shared_caption_ndcg(strings, owners, lambda places: likelihoods.T[places])
            return self._with_sum(ndcg | recalls(likelihoods, owners))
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
        metrics = _by_embeddings(images, texts, strings, owners)
        return self._with_sum(metrics | self._short_map(model, images))

    def _short_map(self, model: Bundle, images: Tensor) -> Metrics:
        """The queries come from the scored images alone, so training has not seen them all."""
        relevant = defaultdict[str, list[int]](list)
        for place, row in enumerate(self._part.rows if self._queries else ()):
            for query in self._queries[row]:
                relevant[query].append(place)
        if not relevant:
            return {}
        texts = text_embeddings(model, list(relevant), self._context.features)
        each = map(_average_precision, (images @ text for text in texts), relevant.values())
        return {"short_map": fmean(each)}

    def _with_sum(self, metrics: Metrics) -> Metrics:
        """Adds the one number that weights are chosen by."""
        both = [metrics[name] for name in ("mean_recall", "short_map") if name in metrics]
        return metrics | ({"recall_and_short_map": fmean(both)} if self._has_short_queries else {})


def _average_precision(scores: Tensor, relevant: list[int]) -> float:
    """A tie counts against the model."""
    theirs = scores[relevant].sort().values
    ranks, hits = (len(s) - torch.searchsorted(s, theirs) for s in (scores.sort().values, theirs))
    return (hits / ranks).mean().item()


def _by_embeddings(images: Tensor, texts: Tensor, strings: list[str], owners: Tensor) -> Metrics:
    # Equal images are scored once, so that rounding cannot break their tie.
    distinct, places = images.unique(dim=0, return_inverse=True)
    ndcg = shared_caption_ndcg(strings, owners, lambda rows: (texts[rows] @ distinct.T)[:, places])
    return ndcg | embedding_recalls(images, texts, owners)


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
