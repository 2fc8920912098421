"""`capsight lineage`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from capsight.errors import printable
from capsight.release.lineage import lineage
from capsight.tracking.store import open_store
from capsight.utils.files import write_atomically
from capsight.workspace.provenance import PACKAGES_THAT_MATTER


def run(arguments: Namespace) -> None:
    with open_store() as client:
        facts, files = lineage(client, arguments.model)
    for name, text in files.items() if arguments.out else ():
        write_atomically(Path(arguments.out) / name, text.encode())
    print(json.dumps(facts, indent=2) if arguments.json else _summary(facts))


def _summary(facts: dict[str, Any]) -> str:
    first = ("model", "run_id", "step", "repository", "commit", "uncommitted", "hardware")
    sections = {
        "Parameters": facts["parameters"],
        "Data, by DVC's hashes": facts["data"],
        "Packages (--json lists all)": {n: facts["packages"].get(n) for n in PACKAGES_THAT_MATTER},
        "Made from": {key: facts[key] for key in first},
        "Audit trail": {
            e["time"]: f"{e['action']} by {e['user']} {e.get('reason', '')}" for e in facts["audit"]
        },
    }
    lines = []
    for title, values in sections.items():
        lines += (
            [title, *(f"  {key}: {value}" for key, value in values.items()), ""] if values else []
        )
    lines.append("To rebuild it, with those packages installed and the source data in its place:")
    return "\n".join(map(printable, [*lines, *(f"  {command}" for command in facts["commands"])]))
