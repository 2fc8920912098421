"""A tagger's accuracy and calibration, and a page of its commonest confusions."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from capsight.config.sections.tasks import TagsTask
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.evaluator import Baseline, Metrics, Step, Task
from capsight.evaluation.features import feature_batches
from capsight.evaluation.metrics.bootstrap import mean_with_interval
from capsight.inference.bundle import Bundle
from capsight.models.tagging import SURE_FROM, TagHead, multi_hot
from capsight.reporting.pages import write_page
from capsight.utils.files import write_json

_BINS, _CONFUSIONS_SHOWN, _IMAGES_SHOWN = 10, 12, 6
Confusions = dict[tuple[str, str], list[tuple[int, float]]]
"""By true and predicted label: the images' places, each with the model's confidence."""


class Tags(Task[Tensor]):
    def __init__(self, config: TagsTask, context: EvalContext) -> None:
        self._part = TaskData(config, context).require("classes", "objects").scored
        self._context = context

    def unsuited(self, bundle: Bundle) -> str:
        if bundle.family.tag_head() is None:
            return "it is no tagger"
        return "" if list(bundle.classes) == self._part.shards.classes else "it has other classes"

    def baseline(self, bundle: Bundle) -> Baseline:
        has = multi_hot(self._part.labels(), len(bundle.classes))
        metrics, _ = _scored(bundle, has.mean(dim=0).expand_as(has), has)
        return Baseline(
            "always naming the commonest labels", metrics.get("top1", metrics.get("f1", 0))
        )

    def steps(self, model: Bundle) -> Iterator[Step[Tensor]]:
        context = self._context
        for _, features in feature_batches(model, model.preprocessing, self._part, context):
            pooled = features.pooled.to(context.hardware.device)
            yield Step(_head(model).probabilities(pooled).cpu())

    def reduce(self, model: Bundle, outputs: list[Tensor], folder: Path | None) -> Metrics:
        has = multi_hot(self._part.labels(), len(model.classes))
        metrics, confusions = _scored(model, torch.cat(outputs), has)
        if folder:
            self._write(confusions, folder)
        return metrics

    def _write(self, confusions: Confusions, folder: Path) -> None:
        shards, rows = self._part.shards, self._part.rows
        listed: list[dict[str, Any]] = [
            {
                "true": true,
                "predicted": said,
                "images": [shards.value(rows[at], "key") for at, _ in each],
            }
            for (true, said), each in sorted(confusions.items(), key=lambda item: -len(item[1]))
        ]
        write_json(folder / "confusions.json", listed)
        shown = [
            entry
            | {
                "pictures": [
                    (shards.image(rows[at]), shards.value(rows[at], "key"), confidence)
                    for at, confidence in confusions[entry["true"], entry["predicted"]][
                        :_IMAGES_SHOWN
                    ]
                ]
            }
            for entry in listed[:_CONFUSIONS_SHOWN]
        ]
        mistakes = sum(map(len, confusions.values()))
        write_page(
            folder / "confusions.html",
            "confusions",
            confusions=shown,
            mistakes=mistakes,
            images=len(rows),
            sure_from=SURE_FROM,
        )


def _head(model: Bundle) -> TagHead:
    return cast(TagHead, model.family.tag_head())


def _scored(model: Bundle, probabilities: Tensor, has: Tensor) -> tuple[Metrics, Confusions]:
    """`top1` is over the columns with one label an image, and `f1` over the others."""
    names, confusions = model.classes, defaultdict[tuple[str, str], list[tuple[int, float]]](list)
    choices, tags, confidences, hits = [], [], [], []
    for classes, is_exclusive in _head(model).by_column():
        chances, truth = probabilities[:, classes := classes.cpu()], has[:, classes].bool()
        if is_exclusive:
            (confidence, said), is_labelled = chances.max(dim=1), truth.any(dim=1)
            is_right = truth[range(len(said)), said]
            choices.append(
                torch.stack([is_right, is_labelled, is_labelled & (confidence >= SURE_FROM)])
            )
            for at in (is_labelled & ~is_right).nonzero()[:, 0].tolist():
                pair = names[classes[truth[at].int().argmax()]], names[classes[said[at]]]
                confusions[pair].append((at, confidence[at].item()))
            counted = is_labelled
        else:
            said, confidence = chances >= 0.5, torch.maximum(chances, 1 - chances)
            is_right = said == truth
            tags.append(torch.stack([2 * (said & truth).sum(1), said.sum(1) + truth.sum(1)]))
            for at, place in (~is_right).nonzero().tolist():
                pair = names[classes[place]], f"not {names[classes[place]]}"
                confusions[pair if truth[at, place] else pair[::-1]].append(
                    (at, confidence[at, place].item())
                )
            counted = said | truth  # The many tags that are rightly absent would hide any error.
        confidences.append(confidence[counted])
        hits.append(is_right[counted])
    metrics: Metrics = {}
    if choices:
        right, labelled, sure = torch.stack(choices, dim=1)
        counts = labelled.sum(dim=0)
        metrics |= mean_with_interval(
            "top1", right.sum(dim=0) / counts.clamp(min=1), counts.clamp(min=1e-9)
        )
        metrics["unsure"] = 1 - (sure.sum() / labelled.sum().clamp(min=1)).item()
        metrics |= {"top1_when_sure": right[sure].float().mean().item()} if sure.any() else {}
    if tags:
        overlap, sizes = torch.stack(tags).sum(dim=0)
        metrics |= mean_with_interval("f1", torch.where(sizes > 0, overlap / sizes, 1.0))
    metrics["calibration_error"] = calibration_error(torch.cat(confidences), torch.cat(hits))
    return metrics, confusions


def calibration_error(confidences: Tensor, hits: Tensor) -> float:
    """The gap between confidence and accuracy, over ten bins of equal width (ECE)."""
    bins = (confidences * _BINS).long().clamp(max=_BINS - 1).numpy()
    gaps = np.bincount(bins, (confidences - hits.float()).numpy())
    return float(np.abs(gaps).sum() / max(1, len(bins)))
