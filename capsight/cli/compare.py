"""`capsight compare`."""

import json
from argparse import Namespace
from pathlib import Path

from capsight.release.comparison import Comparison, find_runs
from capsight.release.comparison_page import write_comparison
from capsight.tracking.store import open_store
from capsight.tracking.sweeps import trial_runs
from capsight.utils.terminal import report


def run(arguments: Namespace) -> None:
    with open_store() as client:
        runs = trial_runs(client, arguments.sweep) if arguments.sweep else []
        if arguments.runs or not arguments.sweep:
            runs += find_runs(client, arguments.runs)
        comparison = Comparison(runs)
        write_comparison(client, comparison, Path(arguments.out))
    print(json.dumps(comparison.as_json(), indent=2) if arguments.json else comparison.as_text())
    report(f"Report: {arguments.out}")
