"""Registered versions on a workspace's tasks: their scores today, and verdicts between them."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from capsight.config.metrics import declared, main_metric
from capsight.config.sections.tasks import TaskConfig
from capsight.data.records import RECORDS, read_records
from capsight.errors import CapsightError
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.factory import build_task
from capsight.evaluation.scoring import SAMPLES, ImageScores, TaskScores, remembered, score
from capsight.evaluation.signature import signature
from capsight.evaluation.verdict import Records, Verdict, verdict
from capsight.inference.bundle import Bundle
from capsight.inference.golden_outputs import agrees, golden_outputs
from capsight.pipeline.paths import WorkspacePaths
from capsight.release.data_differences import cached_prepared
from capsight.release.gates import GateResult
from capsight.serving.version_folder import DIGEST_TAG
from capsight.tracking.faults import is_outage
from capsight.tracking.registry import (
    CHAMPION,
    GOLDEN_OUTPUTS_TAG,
    SIGNATURE_TAG,
    address_of,
    fetched_bundle,
)
from capsight.tracking.runs import downloaded
from capsight.tracking.training_images import TrainingImages, stored_training_images


def champion_of(client: MlflowClient, name: str) -> ModelVersion | None:
    number = client.get_registered_model(name).aliases.get(CHAMPION)
    return client.get_model_version(name, str(number)) if number else None


def open_checked(client: MlflowClient, version: ModelVersion) -> tuple[Bundle | None, GateResult]:
    try:
        with fetched_bundle(client, version) as folder:
            bundle = Bundle.load(folder)
    except (CapsightError, MlflowException, OSError) as error:
        if is_outage(error):
            raise
        return None, GateResult("artifact", False, f"it does not load. {error}")
    found, recorded = golden_outputs(bundle), version.tags.get(GOLDEN_OUTPUTS_TAG)
    if not all(map(math.isfinite, found)):
        return None, GateResult("artifact", False, "its outputs are not numbers.")
    if recorded and not agrees(found, json.loads(recorded)):
        return None, GateResult("artifact", False, "its outputs are not those that were recorded.")
    proof = (
        "reproduces its recorded outputs" if recorded else "is whole; it has no recorded outputs"
    )
    return bundle, GateResult("artifact", True, f"it loads, and {proof}")


def as_recorded(metrics: Mapping[str, float]) -> dict[str, float]:
    """The metrics rounded as the tags are, or equal models would differ."""
    return {key: float(f"{value:.6g}") for key, value in metrics.items()}


class VersionScores:
    """Scores versions on tasks. Recorded scores are used if data and settings are today's."""

    def __init__(
        self, client: MlflowClient, tasks: Mapping[str, TaskConfig], context: EvalContext
    ) -> None:
        self.client, self.tasks, self.context = client, tasks, context
        self._signatures: dict[str, str] = {}
        self._opened: dict[str, tuple[Bundle | None, GateResult]] = {}
        self._recorded: dict[tuple[str | None, str], ImageScores | None] = {}
        self._trained_on: dict[str, TrainingImages | None] = {}

    def opened(self, version: ModelVersion) -> tuple[Bundle | None, GateResult]:
        if (address := address_of(version)) not in self._opened:
            self._opened[address] = open_checked(self.client, version)
        return self._opened[address]

    def recorded(self, version: ModelVersion, name: str, file: str = SAMPLES) -> ImageScores | None:
        """The images' scores in the version's run, if they are from today's data and settings."""
        if not self._is_current(version, name):
            return None
        if (key := (version.run_id, f"eval/{name}/{file}")) not in self._recorded:
            with downloaded(self.client, *key) as path:
                self._recorded[key] = ImageScores.load(path) if path else None
        samples = self._recorded[key]
        return samples if samples and samples.signature == self._signature(name) else None

    def scores(self, version: ModelVersion, name: str) -> TaskScores:
        """A version's scores on a task. Empty if it does not open, or cannot take the task."""
        if self._is_current(version, name):
            prefix, samples = f"eval/{name}/", self.recorded(version, name)
            metrics = {
                k.removeprefix(prefix): float(v)
                for k, v in version.tags.items()
                if k.startswith(prefix)
            }
            main = main_metric(self.tasks[name].metrics, metrics)
            if samples or not (main and f"{main[0]}_low" in metrics):
                return TaskScores(metrics, samples)
        return self.measured(version, name, self.context)

    def measured(self, version: ModelVersion, name: str, context: EvalContext) -> TaskScores:
        bundle, settings = self.opened(version)[0], self.tasks[name]
        if not bundle or (task := build_task(settings, context)).unsuited(bundle):
            return TaskScores({})

        def compute() -> TaskScores:
            context.report(f"Evaluating {address_of(version)} on {name}, as it stands today")
            return score(task, settings, context, bundle)

        metrics, samples = remembered(
            f"version {version.tags[DIGEST_TAG]}", settings, context, compute
        )
        return TaskScores(as_recorded(metrics), samples)

    def seen(self, name: str, *versions: ModelVersion) -> set[int]:
        """The digests of the task's images that trained any of these versions."""
        part = TaskData(self.tasks[name], self.context).scored
        digests, known = (
            list(map(part.shards.digest, part.rows)),
            map(self.training_images, versions),
        )
        return set[int]().union(*(images.among(digests, part.split) for images in known if images))

    def training_images(self, version: ModelVersion) -> TrainingImages | None:
        if (address := address_of(version)) not in self._trained_on:
            found = stored_training_images(self.client, version) or self._from_cache(version)
            if not found:
                self.context.report(
                    f"warning: which images trained {address} is not known, so its scores may be "
                    "too good. `dvc fetch --all-commits` may bring its data."
                )
            self._trained_on[address] = found
        return self._trained_on[address]

    def verdict(
        self,
        name: str,
        ours: ImageScores | None,
        theirs: ImageScores | None,
        *versions: ModelVersion,
    ) -> Verdict | None:
        """The verdict between two `versions`. None unless both scored the same images."""
        metric = ours and declared(self.tasks[name].metrics, ours.metric)
        if not (
            ours
            and theirs
            and metric
            and (ours.metric, ours.digests) == (theirs.metric, theirs.digests)
        ):
            return None
        found = verdict(ours, theirs, metric, self._records(name, ours), self.seen(name, *versions))
        return {"task": name, **found}

    def between(
        self, name: str, version: ModelVersion, other: ModelVersion, role: str = ""
    ) -> Verdict | None:
        ours = self.scores(version, name).samples
        theirs = ours and self.scores(other, name).samples
        against = f"{role}, {address_of(other)}" if role else address_of(other)
        return self.verdict(name, ours, theirs and replace(theirs, model=against), version, other)

    def _is_current(self, version: ModelVersion, name: str) -> bool:
        return version.tags.get(SIGNATURE_TAG + name) == self._signature(name)

    def _signature(self, name: str) -> str:
        if name not in self._signatures:
            self._signatures[name] = signature(self.tasks[name], self.context)
        return self._signatures[name]

    def _records(self, name: str, samples: ImageScores) -> Records:
        """A labelled image's class counts as one more column."""
        data = TaskData(self.tasks[name], self.context)
        path, shards = data.folder / RECORDS, data.scored.shards
        if Path(self.tasks[name].data) == WorkspacePaths.prepared:
            path = WorkspacePaths(self.context.base).data_report / RECORDS
        table = read_records(path, "Run `dvc checkout --force`.", split=[samples.split])
        records = {row["digest"]: row for row in table.to_pylist()} if table else {}
        for row in data.scored.rows if shards.kind == "classes" else ():
            record = records.setdefault(shards.digest(row), {})
            label = shards.classes[shards.value(row, "labels")[0]]
            record["columns"] = {"class": label} | (record.get("columns") or {})
        return records

    def _from_cache(self, version: ModelVersion) -> TrainingImages | None:
        """A version of an earlier release names its prepared data, which DVC may still have."""
        from capsight.pipeline.dvc.cache import opened_cache

        if not (md5 := version.tags.get("data.prepared.md5")) or not self.context.home:
            return None
        with (
            opened_cache(WorkspacePaths(self.context.home)) as cache,
            cached_prepared(cache, md5) as folder,
        ):
            return TrainingImages.of(folder) if folder else None
