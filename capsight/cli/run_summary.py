"""What `capsight run` says at its end, and `capsight runs` of each."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from capsight.api.results import RunInfo
from capsight.config.metrics import Metric, starting_metrics
from capsight.config.sections.data import CORRECTIONS
from capsight.config.sections.tasks import TaskConfig
from capsight.errors import printable
from capsight.pipeline.paths import WorkspacePaths
from capsight.reporting.audits import AUDIT, audit_lines
from capsight.reporting.headlines import beside_start, headlines
from capsight.reporting.markdown import table
from capsight.reporting.verdicts import verdict_lines
from capsight.utils.files import read_json
from capsight.utils.terminal import as_size
from capsight.workspace.servers.local import running_servers

_SHOWN = 3


def run_summary(
    paths: WorkspacePaths, tasks: Mapping[str, TaskConfig], results: dict[str, Any]
) -> str:
    lines = ["", f"{results['model']} is version {results['version']}.", ""]
    samples = []
    for task, metrics in results["evaluate"].items():
        folder = Path(os.path.relpath(paths.evaluation)) / task
        lines += _scores(task, tasks[task].metrics, metrics)
        if "cider_d" in metrics:
            lines += _captions(read_json(folder / "predictions.json"))
        if (folder / "queries.json").exists():
            lines += _queries(read_json(folder / "queries.json"))
        if "top1_untrained" not in metrics:
            pictures = [*folder.glob("*.html")] or folder.glob("*.png")
            samples += [f"Pictures   {picture}" for picture in pictures]
    for verdict in results["verdicts"]:
        lines += ["", *verdict_lines(verdict, tasks[verdict["task"]].metrics)]
    report = Path(os.path.relpath(paths.data_report))
    if (
        findings := list(audit_lines(read_json(report / AUDIT)))
        if (report / AUDIT).exists()
        else []
    ):
        lines += [
            "",
            f"Rows to look at, and to correct in {CORRECTIONS}:",
            *(f"  {f}" for f in findings),
        ]
        samples.append(f"Rows       {report / 'report.html'}")
    page = f"/experiments/{results['experiment_id']}/runs/{results['run_id']}"
    servers = running_servers(paths.root)
    record = servers.mlflow_page(page) if servers else "capsight up"
    return "\n".join(
        [
            *lines,
            "",
            *samples,
            "Curves     dvc plots show",
            f"MLflow     {record}",
            f'In Python  capsight.load("{results["model"]}")',
        ]
    )


def runs_table(runs: Sequence[RunInfo]) -> str:
    rows = [["run", "status", "submitted", "model", "disk", "overrides"]]
    for run in runs:
        overrides = " ".join(f"{key}={json.dumps(value)}" for key, value in run.overrides.items())
        submitted = datetime.fromisoformat(run.submitted).astimezone().strftime("%Y-%m-%d %H:%M")
        status, size = run.status + ", applied" * run.is_applied, as_size(run.disk_bytes)
        rows.append([run.name, status, submitted, run.model or "", size, overrides[:80]])
    return table(rows) if runs else "There are no runs yet."


def _scores(task: str, declared: Sequence[Metric], metrics: Mapping[str, float]) -> list[str]:
    if starting_metrics(metrics):
        return [
            f"{task}: {name} {shown}" for name, shown in beside_start(declared, metrics).items()
        ]
    if "top1_untrained" in metrics:
        shown = (
            f"linear probe {metrics['top1']:.1%} top-1; "
            f"the same backbone untrained {metrics['top1_untrained']:.1%}"
        )
    elif "cider_d" in metrics:
        shown = (
            f"loss {metrics['loss']:.3f}, CIDEr-D {metrics['cider_d']:.3f}, "
            f"{metrics['exact_match']:.1%} equal to a reference word for word"
        )
    elif "loss" in metrics and all(name.startswith("loss") for name in metrics):
        shown = f"loss {metrics['loss']:.3f}"
    else:
        shown = ", ".join(f"{name} {shown}" for name, shown in headlines(declared, metrics).items())
    return [f"{task}: {shown}"]


def _varied(entries: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """A few entries of different texts, and from all over the split."""
    distinct = list({entry[key]: entry for entry in entries}.values())
    places = {len(distinct) * (2 * number + 1) // (2 * _SHOWN) for number in range(_SHOWN)}
    return [distinct[place] for place in sorted(places)]


def _captions(predictions: list[dict[str, Any]]) -> Iterator[str]:
    for entry in _varied(predictions, "caption"):
        truth = max(entry["references"], key=lambda text: _likeness(text, entry["caption"]))
        yield printable(f"  {entry['image']}  said:  {entry['caption']}")
        yield printable(f"  {' ' * len(entry['image'])}  truth: {truth}")


def _queries(queries: list[dict[str, Any]]) -> Iterator[str]:
    for entry in _varied(queries, "text"):
        yield printable(f'  "{entry["text"]}" finds its image at rank {entry["rank"]}')


def _likeness(first: str, second: str) -> float:
    return SequenceMatcher(None, first.lower(), second).ratio()
