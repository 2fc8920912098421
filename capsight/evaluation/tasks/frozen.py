"""Tasks on frozen features: linear probe, k-NN, low-shot and the VOC07 SVMs."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsight.config.sections.tasks import KnnTask, LowShotTask, ProbeTask, SvmTask, TransferTask
from capsight.data.transforms.preprocessing import Preprocessing
from capsight.errors import CapsightError
from capsight.evaluation.context import EvalContext, Part, TaskData
from capsight.evaluation.evaluator import Baseline, Metrics, Step, Task
from capsight.evaluation.features import feature_batches
from capsight.evaluation.metrics import classifiers
from capsight.evaluation.metrics.bootstrap import Weights, mean_with_interval, with_interval
from capsight.evaluation.metrics.classes import best_five, class_metrics, commonest_class
from capsight.evaluation.metrics.classifiers import Labelled, choose
from capsight.inference.bundle import Bundle
from capsight.utils.files import write_json

Settings = TypeVar("Settings", bound=TransferTask)
FeatureRows = tuple[str, Tensor]
"""Some pooled features, and what they are to the task, such as `fitted`."""


class _Frozen(Task[FeatureRows], Generic[Settings]):
    _KINDS: tuple[str, ...] = ("classes",)

    def __init__(self, config: Settings, context: EvalContext) -> None:
        data = TaskData(config, context).require(*self._KINDS)
        self._config, self._context = config, context
        self._fitted, self._scored = data.fitted(), data.scored
        self._classes = self._scored.shards.classes

    def _view(self, bundle: Bundle) -> Preprocessing:
        return bundle.preprocessing.at(self._config.resolution, self._config.resize_to)

    def _variants(self, bundle: Bundle) -> Mapping[str, Bundle]:
        return {"": bundle}

    def baseline(self, bundle: Bundle) -> Baseline:
        return commonest_class(self._scored.labels())

    def steps(self, model: Bundle) -> Iterator[Step[FeatureRows]]:
        for suffix, bundle in self._variants(model).items():
            for name, part in (("fitted", self._fitted), ("scored", self._scored)):
                for _, found in feature_batches(bundle, self._view(bundle), part, self._context):
                    yield Step((name + suffix, found.pooled))

    def reduce(self, model: Bundle, outputs: list[FeatureRows], folder: Path | None) -> Metrics:
        device, metrics = self._context.hardware.device, Metrics()
        features = {
            name: torch.cat([values for owner, values in outputs if owner == name]).to(device)
            for name in dict(outputs)
        }
        if folder:
            sizes = {"train_images": len(self._fitted.rows), "test_images": len(self._scored.rows)}
            write_json(folder / "dataset.json", {"classes": self._classes, **sizes})
        for suffix in (name.removeprefix("fitted") for name in features if "fitted" in name):
            pair = features[f"fitted{suffix}"], features[f"scored{suffix}"]
            found = self._score(*pair, None if suffix else folder)
            metrics |= {name + suffix: value for name, value in found.items()}
        return metrics

    @abstractmethod
    def _score(self, fitted: Tensor, scored: Tensor, folder: Path | None) -> Metrics: ...

    def _labelled(self, fitted: Tensor) -> Labelled:
        return Labelled(fitted, torch.tensor(self._fitted.labels(), device=fitted.device)[:, 0])

    def _best_of(
        self,
        name: str,
        grid: list[Any],
        score_all: Any,
        fitted: Tensor,
        scored: Tensor,
        folder: Path | None,
    ) -> Metrics:
        """The scored images' labels are read only after the choice is made."""
        train, score_all = self._labelled(fitted), partial(score_all, classes=len(self._classes))
        chosen = choose(train, grid, score_all)
        guesses = best_five(score_all(train, scored, [chosen])[0])
        labels = np.array(self._scored.labels())[:, 0]
        return class_metrics(guesses, labels, self._classes, folder) | {name: chosen}


class LinearProbe(_Frozen[ProbeTask]):
    def _variants(self, bundle: Bundle) -> Mapping[str, Bundle]:
        # Published weights are set beside their own scores, and not beside random ones.
        is_wanted = self._config.untrained
        is_wanted = not bundle.is_adapted if is_wanted is None else is_wanted
        return {"": bundle} | ({"_untrained": bundle.as_untrained()} if is_wanted else {})

    def _score(self, fitted: Tensor, scored: Tensor, folder: Path | None) -> Metrics:
        config = self._config
        if config.rates:
            by_rate = partial(classifiers.by_rate, epochs=config.epochs)
            return self._best_of("rate", sorted(config.rates), by_rate, fitted, scored, folder)
        strongest_first = sorted(config.l2_grid, reverse=True)
        return self._best_of("l2", strongest_first, classifiers.by_l2, fitted, scored, folder)


class NearestNeighbours(_Frozen[KnnTask]):
    def _score(self, fitted: Tensor, scored: Tensor, folder: Path | None) -> Metrics:
        vote = partial(classifiers.by_neighbours, temperature=self._config.temperature)
        return self._best_of("k", sorted(self._config.neighbours), vote, fitted, scored, folder)


class LowShot(_Frozen[LowShotTask]):
    """Accuracy from a few labels. Nothing is chosen here: so few labels leave none to choose on."""

    def _score(self, fitted: Tensor, scored: Tensor, folder: Path | None) -> Metrics:
        config, train, metrics, table = self._config, self._labelled(fitted), Metrics(), {}
        labels = np.array(self._scored.labels())[:, 0]
        for shots in sorted(config.shots):
            draws = (
                classifiers.few_shots(train, shots, config.seed + n) for n in range(config.draws)
            )
            scores = (
                classifiers.by_l2(few, scored, [config.l2], len(self._classes)) for few in draws
            )
            hits = np.array([best_five(logits)[:, 0] == labels for (logits,) in scores])
            metrics |= mean_with_interval(f"top1_at_{shots}", hits.mean(axis=0))
            metrics[f"top1_at_{shots}_std"] = float(hits.mean(axis=1).std())
            table[shots] = hits.mean(axis=1).tolist()
        if folder:
            write_json(folder / "top1_by_draw.json", table)
        return metrics


class Svm(_Frozen[SvmTask]):
    _KINDS = ("objects", "classes")

    def _view(self, bundle: Bundle) -> Preprocessing:
        size = self._config.resolution or bundle.preprocessing.size
        return bundle.preprocessing.at(size, self._config.resize_to or round(size * 256 / 224))

    def _score(self, fitted: Tensor, scored: Tensor, folder: Path | None) -> Metrics:
        # Only here, since scikit-learn is slow to import.
        from capsight.evaluation.metrics.svm import average_precision, fit_one_class

        train, queries = (normalize(features).cpu().numpy() for features in (fitted, scored))
        in_train, in_test = (self._presence(part) for part in (self._fitted, self._scored))
        judged, table = [], []
        for label in np.flatnonzero((in_test == 1).any(axis=0)):
            # A difficult object is a negative in training, and is left out of the test.
            scores, cost = fit_one_class(
                train, in_train[:, label] == 1, self._config.costs, queries
            )
            counted = in_test[:, label] >= 0
            precision = average_precision(in_test[:, label] == 1, scores)
            judged.append((precision, counted))
            table.append({"class": self._classes[label], "ap": precision(counted), "cost": cost})
        if not judged:
            raise CapsightError(
                f"{self._config.data}: no scored image has a label. Check the data."
            )
        if folder:
            write_json(folder / "per_class.json", table)

        def mean(weights: Weights) -> float:
            each = np.array([precision(weights * counted) for precision, counted in judged])
            return float(each[~np.isnan(each)].mean()) if not np.isnan(each).all() else np.nan

        return with_interval("map", mean, len(queries), draws=200, is_biased=True)

    def baseline(self, bundle: Bundle) -> Baseline:
        shares = (self._presence(self._scored) == 1).mean(axis=0)
        return Baseline("ranking the images at random", float(shares[shares > 0].mean()))

    def _presence(self, part: Part) -> Any:
        """(images, classes): 1 if it is there, -1 if only as difficult objects, else 0."""
        presence = np.zeros((len(part.rows), len(self._classes)), np.int8)
        for place, row in enumerate(part.rows):
            presence[place, [i["label"] for i in part.shards.objects(row)["instances"]]] = -1
            presence[place, part.shards.value(row, "labels")] = 1
        return presence
