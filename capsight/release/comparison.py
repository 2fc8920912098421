"""Runs side by side: what differed, what came of it, and whether the scores compare."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from capsight.config.metrics import Metric
from capsight.errors import CapsightError, printable
from capsight.plugins import TASKS
from capsight.reporting.headlines import headlines
from capsight.reporting.markdown import table
from capsight.tracking.address import is_registry_address
from capsight.tracking.registry import SIGNATURE_TAG, find_version
from capsight.tracking.runs import search_runs

_NEWEST_SHOWN = 6


@dataclass(frozen=True)
class Entry:
    name: str
    run: Run

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        by_task: dict[str, dict[str, float]] = {}
        for key, value in sorted(self.run.data.metrics.items()):
            if found := re.fullmatch(r"eval/([^/]+)/(.+)", key):
                by_task.setdefault(found[1], {})[found[2]] = value
        return by_task

    def declared(self, task: str) -> Sequence[Metric]:
        """Nothing, for the task of a plug-in that is not installed here."""
        kind = self.run.data.tags.get(f"evaluate.{task}.kind", "")
        return TASKS.load(kind).metrics if kind in TASKS else ()


def find_runs(client: MlflowClient, names: Sequence[str]) -> list[Run]:
    """Registry addresses or run ids; with none, the newest finished runs."""
    if not names:
        wanted = "attributes.status = 'FINISHED' and params.`train.steps` != ''"
        return search_runs(client, wanted, _NEWEST_SHOWN)[::-1]
    runs = []
    for name in names:
        if is_registry_address(name):
            version = find_version(client, name)
            if "checkpoint" in version.tags or not version.run_id:
                raise CapsightError(
                    f"{name} has no scores of its own. Use `capsight evaluate` on it."
                )
            name = version.run_id
        elif not re.fullmatch(r"[0-9a-f]{32}", name):
            raise CapsightError(
                f"{name} is neither a run id nor an address such as models:/capsight/3. "
                "For bundle folders, use `capsight evaluate`."
            )
        runs.append(client.get_run(name))
    return runs


class Comparison:
    def __init__(self, runs: Sequence[Run]) -> None:
        if not runs:
            raise CapsightError("There are no finished runs to compare. Run `capsight run` first.")
        self.entries: list[Entry] = []
        for run in {run.info.run_id: run for run in runs}.values():
            version = run.data.tags.get("registered_as", "").rpartition("/")[2]
            name = f"v{version} {run.info.run_name}" if version else str(run.info.run_name)
            is_taken = any(entry.name == name for entry in self.entries)
            self.entries.append(Entry(f"{name} {run.info.run_id[:6]}" if is_taken else name, run))

    def differing_parameters(self) -> dict[str, list[str]]:
        keys = sorted({key for entry in self.entries for key in entry.run.data.params})
        rows = {key: [e.run.data.params.get(key, "") for e in self.entries] for key in keys}
        return {k: v for k, v in rows.items() if len(set(v)) > 1 and not k.startswith("runtime.")}

    def headline_metrics(self) -> dict[str, list[str]]:
        rows: dict[str, list[str]] = {}
        for place, entry in enumerate(self.entries):
            shown = {
                f"{t}, {n}": v
                for t, own in entry.scores.items()
                for n, v in headlines(entry.declared(t), own).items()
            }
            if "val/loss" in entry.run.data.metrics:
                shown["validation loss"] = f"{entry.run.data.metrics['val/loss']:.3f}"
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
            has_all = all(SIGNATURE_TAG + task in entry.run.data.tags for entry in scored)
            tag = SIGNATURE_TAG + task if has_all else f"data.eval.{task}.md5"
            if groups := _groups(scored, lambda run, tag=tag: run.data.tags.get(tag)):
                found.append(f"{task} was scored on different data or settings: {groups}.")
        for what, value_of in {
            "vocabularies": lambda run: run.data.tags.get("data.vocabulary.md5"),
            "objectives": lambda run: run.data.params.get("model.objective"),
            "prepared data": lambda run: run.data.tags.get("data.prepared.md5"),
        }.items():
            if groups := _groups(self.entries, value_of):
                found.append(f"Losses do not compare across different {what}: {groups}.")
        return found

    def as_text(self) -> str:
        rows = self.differing_parameters() | self.headline_metrics()
        lines = [["", *(entry.name for entry in self.entries)], *([k, *v] for k, v in rows.items())]
        return "\n\n".join([table(lines), *(f"Warning: {printable(w)}" for w in self.warnings())])

    def as_json(self) -> dict[str, Any]:
        runs = [
            {"name": e.name, "run_id": e.run.info.run_id, "evaluate": e.scores}
            for e in self.entries
        ]
        return {
            "runs": runs,
            "parameters": self.differing_parameters(),
            "warnings": self.warnings(),
        }


def _groups(entries: Sequence[Entry], value_of: Callable[..., str | None]) -> str:
    """Empty if they are all alike."""
    groups: dict[str | None, list[str]] = {}
    for entry in entries:
        groups.setdefault(value_of(entry.run), []).append(entry.name)
    return " against ".join(map(", ".join, groups.values())) if len(groups) > 1 else ""
