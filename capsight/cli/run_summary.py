"""What `capsight run` says at its end."""

import os
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from capsight.config.sections.tasks import Declared
from capsight.reporting.headlines import headlines
from capsight.utils.files import read_json
from capsight.workspace.paths import WorkspacePaths
from capsight.workspace.servers import running_servers


def run_summary(paths: WorkspacePaths, declared: Declared, results: dict[str, Any]) -> str:
    lines = ["", f"{results['model']} is version {results['version']}.", ""]
    samples = []
    for task, metrics in results["evaluate"].items():
        if "top1_untrained" in metrics:
            lines.append(
                f"{task}: linear probe {metrics['top1']:.1%} top-1; "
                f"the same backbone untrained {metrics['top1_untrained']:.1%}"
            )
            continue
        folder = Path(os.path.relpath(paths.evaluation)) / task
        if not (folder / "samples.html").exists():
            shown = ", ".join(
                f"{name} {value}" for name, value in headlines(declared[task], metrics).items()
            )
            lines.append(f"{task}: {shown}")
            samples += [f"Pictures   {picture}" for picture in folder.glob("*.png")]
            continue
        lines.append(f"{task}: validation loss {metrics['loss']:.3f}")
        samples.append(f"Pictures   {folder / 'samples.html'}")
        if "cider_d" not in metrics:
            continue
        lines[-1] += (
            f", CIDEr-D {metrics['cider_d']:.3f}, "
            f"{metrics['exact_match']:.1%} equal to a reference word for word"
        )
        for entry in read_json(folder / "predictions.json")[:3]:
            lines.append(f"  {entry['image']}  said:  {entry['caption']}")
            truth = max(entry["references"], key=lambda text: _likeness(text, entry["caption"]))
            lines.append(f"  {' ' * len(entry['image'])}  truth: {truth}")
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


def _likeness(first: str, second: str) -> float:
    return SequenceMatcher(None, first.lower(), second).ratio()
