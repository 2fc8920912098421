"""Holds a candidate against the champion, earlier champions, its start and a blind guess."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from capsight.config.metrics import (
    START_SUFFIX,
    Metric,
    headline_metrics,
    main_metric,
    starting_metrics,
)
from capsight.config.sections.promotion import PromotionConfig
from capsight.config.sections.tasks import declared_by
from capsight.errors import CapsightError
from capsight.evaluation.context import TaskData
from capsight.evaluation.factory import build_task
from capsight.evaluation.scoring import START_SAMPLES, TaskScores
from capsight.evaluation.starting_scores import OpenStart, starting_scores
from capsight.evaluation.verdict import Verdict
from capsight.inference.bundle import Bundle
from capsight.release.gates import (
    GateResult,
    against_baseline,
    against_start,
    has_tolerance,
    judge,
    no_worse,
)
from capsight.release.versions import VersionScores, as_recorded
from capsight.tracking.faults import is_outage

BEST_CHAMPIONS_TAG = "best_earlier_champions"
"""On a promoted version: by task, the number of an earlier champion that scored higher."""


class Judgement:
    def __init__(
        self,
        versions: VersionScores,
        config: PromotionConfig,
        candidate: ModelVersion,
        champion: ModelVersion | None,
    ) -> None:
        self._versions, self._config, self._tasks = versions, config, versions.tasks
        self._candidate, self._champion = candidate, champion
        self.verdicts: list[Verdict] = []
        self.best: dict[str, str] = {}
        """The value of `BEST_CHAMPIONS_TAG` for the candidate."""

    def gates(self, bundle: Bundle, open_start: OpenStart) -> list[GateResult]:
        config, champion = self._config, self._champion
        found = {name: self._versions.scores(self._candidate, name) for name in self._tasks}
        scores = {name: of_task.metrics for name, of_task in found.items()}
        if champion:
            gates = self._against_champions(champion, bundle, scores)
        else:
            gates = judge(config, declared_by(self._tasks), scores, None, True)
        for name, task in self._tasks.items():
            # Later models answer to the champion, but for what they must not forget.
            if task.general_knowledge or (not champion and config.regression is not None):
                gates += self._against_start(name, found[name], bundle, open_start)
        for name, task in self._tasks.items() if not champion and config.beat_baseline else ():
            # A first champion has no model to beat, so it must at least beat a blind guess.
            main = main_metric(task.metrics, scores[name])
            if main and (baseline := build_task(task, self._versions.context).baseline(bundle)):
                gates.append(against_baseline(name, *main, scores[name], baseline))
        return gates

    def _against_champions(
        self, champion: ModelVersion, bundle: Bundle, scores: dict[str, dict[str, float]]
    ) -> list[GateResult]:
        versions, config = self._versions, self._config
        paired, ours, theirs = dict[str, list[GateResult]](), dict(scores), {}
        for name in self._tasks:
            theirs[name] = versions.scores(champion, name).metrics
            if verdict := versions.between(name, self._candidate, champion, "the champion"):
                self.verdicts.append(verdict)
                if config.regression is not None and not has_tolerance(
                    config, name, verdict["metric"]
                ):
                    paired[name] = [
                        *self._no_worse(verdict),
                        *self._against_best(champion, verdict),
                    ]
            if name not in paired or any(gate.startswith(f"eval/{name}/") for gate in config.gates):
                ours[name], theirs[name] = self._on_unseen(name, champion) or (
                    ours[name],
                    theirs[name],
                )
        opened = versions.opened(champion)[0]
        alike = bool(opened and _loss_means(opened) == _loss_means(bundle))
        on_scores = judge(config, declared_by(self._tasks), ours, theirs, alike, paired)
        return [*(gate for gates in paired.values() for gate in gates), *on_scores]

    def _on_unseen(self, name: str, champion: ModelVersion) -> list[dict[str, float]]:
        """Both models' metrics on the images that trained neither, unless that is all of them."""
        versions, both = self._versions, (self._candidate, champion)
        if not (seen := versions.seen(name, *both)):
            return []
        context = replace(versions.context, excluded=frozenset(seen))
        if not TaskData(self._tasks[name], context).scored.rows:
            versions.context.report(
                f"warning: every image of {name} trained one of the two models."
            )
            return [{}, {}]
        return [versions.measured(version, name, context).metrics for version in both]

    def _against_best(self, champion: ModelVersion, verdict: Verdict) -> Iterator[GateResult]:
        """The best champion so far sets the bar, so that small losses cannot add up."""
        name, rivals = verdict["task"], {str(champion.version): verdict}
        number = json.loads(champion.tags.get(BEST_CHAMPIONS_TAG, "{}")).get(name)
        best = number and number != str(self._candidate.version) and self._version(number)
        if found := best and self._versions.between(
            name, self._candidate, best, "an earlier champion"
        ):
            self.verdicts.append(rivals.setdefault(number, found))
            yield from self._no_worse(found, "_best")
        metric = self._metric(verdict)
        losses = {
            rival: metric.behind(0, found["difference"] or 0) for rival, found in rivals.items()
        }
        if max(losses.values()) > 0:
            self.best[name] = max(losses, key=losses.__getitem__)

    def _version(self, number: str) -> ModelVersion | None:
        try:
            return self._versions.client.get_model_version(self._candidate.name, number)
        except MlflowException as error:
            if is_outage(error):
                raise
            return None  # It was deleted.

    def _against_start(
        self, name: str, ours: TaskScores, bundle: Bundle, open_start: OpenStart
    ) -> list[GateResult]:
        versions, task, metrics = self._versions, self._tasks[name], ours.metrics
        try:
            if starting_metrics(metrics):
                start = versions.recorded(self._candidate, name, START_SAMPLES)
            else:
                of_start, start = starting_scores(bundle, task, versions.context, open_start)
                metrics = metrics | as_recorded(of_start)
        except CapsightError as error:
            return [
                GateResult(f"eval/{name}", False, f"its starting model cannot be scored. {error}")
            ]
        gates = list(against_start(self._config, name, task, metrics))
        if verdict := versions.verdict(name, ours.samples, start, self._candidate):
            self.verdicts.append(verdict)
            if not (task.general_knowledge or has_tolerance(self._config, name, verdict["metric"])):
                gates += self._no_worse(verdict, f"{START_SUFFIX}_paired")
        return gates

    def _metric(self, verdict: Verdict) -> Metric:
        key = verdict["metric"]
        return headline_metrics(self._tasks[verdict["task"]].metrics, [key])[key]

    def _no_worse(self, verdict: Verdict, suffix: str = "") -> Iterator[GateResult]:
        return no_worse(verdict, self._metric(verdict), self._config.regression or 0, suffix)


def _loss_means(bundle: Bundle) -> tuple[Any, ...]:
    architecture, tokenizer = bundle.network.architecture, bundle.tokenizer
    model = architecture.model
    return (
        model.objective,
        model.masking,
        model.settings,
        (model.contrastive.loss, model.contrastive.weight),
        model.needs_vocabulary and (architecture.max_length, tokenizer and tokenizer.files()),
    )
