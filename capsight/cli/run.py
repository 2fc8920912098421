"""`capsight run`."""

import json
import os
from argparse import Namespace
from difflib import SequenceMatcher
from typing import Any

from capsight.cli.prefect_server import choose_prefect
from capsight.config.documents import parse_assignments
from capsight.config.loading import load_config
from capsight.errors import CapsightError
from capsight.reporting.headlines import headlines
from capsight.utils.files import read_json
from capsight.workspace import checks
from capsight.workspace import paths as layout
from capsight.workspace.overrides import unchanged_params
from capsight.workspace.servers import Addresses, running_servers


def run(arguments: Namespace) -> None:
    root = layout.find_workspace()
    os.chdir(root)
    overrides = parse_assignments(arguments.set)
    # The flow checks these too, but only once a server has started.
    config = load_config(unchanged_params(root), overrides)
    checks.check_source(root, config)
    checks.check_training_and_evaluation(root, config)

    servers = running_servers(root)
    choose_prefect(root)
    from capsight.flows.pretrain import pretrain_flow

    state = pretrain_flow(overrides, return_state=True)
    if not state.is_completed():
        raise CapsightError(state.message)
    results: Any = state.result()
    print(json.dumps(results, indent=2) if arguments.json else _summary(results, servers))


def _summary(results: dict[str, Any], servers: Addresses | None) -> str:
    lines = ["", f"{results['model']} is version {results['version']}.", ""]
    samples = []
    for task, metrics in results["evaluate"].items():
        if "top1_untrained" in metrics:
            lines.append(
                f"{task}: linear probe {metrics['top1']:.1%} top-1; "
                f"the same backbone untrained {metrics['top1_untrained']:.1%}"
            )
            continue
        folder = layout.EVALUATION / task
        if not (folder / "samples.html").exists():
            shown = ", ".join(f"{name} {value}" for name, value in headlines(metrics).items())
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
