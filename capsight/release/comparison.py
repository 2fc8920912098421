"""Runs side by side: what differed, what came of it, and whether the scores compare."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from capsight.config.metrics import Metric
from capsight.config.migration import with_current_keys
from capsight.errors import CapsightError, printable
from capsight.plugins import TASKS
from capsight.reporting.headlines import headlines
from capsight.reporting.markdown import table
from capsight.tracking.address import is_registry_address
from capsight.tracking.datasets import training_profile
from capsight.tracking.registry import SIGNATURE_TAG, whole_version
from capsight.tracking.runs import search_runs

_NEWEST_SHOWN = 6


@dataclass(frozen=True)
class Entry:
    """A run, or a model from elsewhere that has been scored just now."""

    name: str
    params: Mapping[str, str]
    tags: Mapping[str, str]
    metrics: Mapping[str, float]
    run_id: str | None = None
    counts: Mapping[str, Any] = field(default_factory=dict)
    """The counts of the data that it was trained on."""

    @classmethod
    def of(cls, run: Run) -> "Entry":
        data, version = run.data, run.data.tags.get("registered_as", "").rpartition("/")[2]
        name = f"v{version} {run.info.run_name}" if version else str(run.info.run_name)
        return cls(
            name,
            with_current_keys(data.params),
            data.tags,
            data.metrics,
            run.info.run_id,
            training_profile(run),
        )

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        by_task: dict[str, dict[str, float]] = {}
        for key, value in sorted(self.metrics.items()):
            if found := re.fullmatch(r"eval/([^/]+)/(.+)", key):
                by_task.setdefault(found[1], {})[found[2]] = value
        return by_task

    def declared(self, task: str) -> Sequence[Metric]:
        """A task's metrics. There are none for the task of a plug-in that is not installed here."""
        kind = self.tags.get(f"evaluate.{task}.kind", "")
        return TASKS.load(kind).metrics if kind in TASKS else ()


def newest_runs(client: MlflowClient, model: str | None) -> list[Run]:
    """The newest finished runs; on a shared store, those of that registered model."""
    wanted = "attributes.status = 'FINISHED' and params.`train.steps` != ''"
    wanted += f" and tags.registered_as LIKE 'models:/{model}/%'" if model else ""
    return search_runs(client, wanted, _NEWEST_SHOWN)[::-1]


def named_run(client: MlflowClient, name: str) -> Run:
    if is_registry_address(name):
        version = whole_version(client, name)
        if "checkpoint" in version.tags or not version.run_id:
            raise CapsightError(f"{name} has no scores of its own. Use `capsight evaluate` on it.")
        return client.get_run(version.run_id)
    if not re.fullmatch(r"[0-9a-f]{32}", name):
        raise CapsightError(
            f"{name} is neither a run id, nor an address such as models:/capsight/3, nor a "
            "bundle's folder. Check it."
        )
    return client.get_run(name)


class RunComparison:
    def __init__(self, entries: Sequence[Entry]) -> None:
        if not entries:
            raise CapsightError("There are no finished runs to compare. Run `capsight run` first.")
        self.entries: list[Entry] = []
        for added in {entry.run_id or entry.name: entry for entry in entries}.values():
            is_taken = any(entry.name == added.name for entry in self.entries)
            self.entries.append(
                replace(added, name=f"{added.name} {(added.run_id or '')[:6]}")
                if is_taken
                else added
            )
        self.data: dict[str, list[str]] = {}
        """How their training data differs."""
        self.verdicts: list[dict[str, Any]] = []
        self.said: list[str] = []
        """The verdicts in sentences."""

    def differing_parameters(self) -> dict[str, list[str]]:
        """A model from elsewhere lacks most of them, which is no difference."""
        found = {}
        for key in sorted({key for entry in self.entries for key in entry.params}):
            known = {e.params.get(key) for e in self.entries if e.run_id or key in e.params}
            if len(known) > 1 and not key.startswith("runtime."):
                found[key] = [entry.params.get(key, "") for entry in self.entries]
        return found

    def headline_metrics(self) -> dict[str, list[str]]:
        rows: dict[str, list[str]] = {}
        for place, entry in enumerate(self.entries):
            shown = {
                f"{t}, {n}": v
                for t, metrics in entry.scores.items()
                for n, v in headlines(entry.declared(t), metrics).items()
            }
            if "val/loss" in entry.metrics:
                shown["validation loss"] = f"{entry.metrics['val/loss']:.3f}"
            for name, value in shown.items():
                rows.setdefault(name, [""] * len(self.entries))[place] = value
        return rows

    def warnings(self) -> list[str]:
        found = []
        for task in dict.fromkeys(task for entry in self.entries for task in entry.scores):
            scored = [entry for entry in self.entries if task in entry.scores]
            if not all(entry.declared(task) for entry in scored):
                found.append(f"{task} is not shown: its kind is a plug-in that is not installed.")
            # Older runs have DVC's hash of the data only.
            has_all = all(SIGNATURE_TAG + task in entry.tags for entry in scored)
            tag = SIGNATURE_TAG + task if has_all else f"data.eval.{task}.md5"
            if groups := _groups(scored, lambda entry, tag=tag: entry.tags.get(tag)):
                found.append(f"{task} was scored on different data or settings: {groups}.")
        for what, value_of in {
            "vocabularies": lambda entry: entry.tags.get("data.vocabulary.md5"),
            "objectives": lambda entry: entry.params.get("model.objective"),
            "prepared data": lambda entry: entry.tags.get("data.prepared.md5"),
        }.items():
            if groups := _groups([entry for entry in self.entries if entry.run_id], value_of):
                found.append(f"Losses do not compare across different {what}: {groups}.")
        return found

    def as_text(self) -> str:
        data = {f"data: {name}": values for name, values in self.data.items()}
        rows = self.differing_parameters() | data | self.headline_metrics()
        lines = [["", *(entry.name for entry in self.entries)], *([k, *v] for k, v in rows.items())]
        return "\n\n".join(
            [table(lines), *self.said, *(f"Warning: {printable(w)}" for w in self.warnings())]
        )

    def as_json(self) -> dict[str, Any]:
        runs = [{"name": e.name, "run_id": e.run_id, "evaluate": e.scores} for e in self.entries]
        return {
            "runs": runs,
            "parameters": self.differing_parameters(),
            "warnings": self.warnings(),
            "data": self.data,
            "verdicts": self.verdicts,
        }


def _groups(entries: Sequence[Entry], value_of: Callable[..., str | None]) -> str:
    """The entries' names, grouped by a value. Empty if they are all alike."""
    groups: dict[str | None, list[str]] = {}
    for entry in entries:
        groups.setdefault(value_of(entry), []).append(entry.name)
    return " against ".join(map(", ".join, groups.values())) if len(groups) > 1 else ""
