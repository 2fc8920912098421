"""`capsight doctor`."""

import json
import os
from argparse import Namespace

from capsight.config.documents import parse_assignments
from capsight.config.loading import config_from_presets, load_config
from capsight.errors import CapsightError
from capsight.utils.terminal import report
from capsight.workspace import paths as layout
from capsight.workspace.doctor.findings import examine
from capsight.workspace.environment import without_secrets
from capsight.workspace.overrides import unchanged_params


def run(arguments: Namespace) -> None:
    overrides = parse_assignments(arguments.set)
    try:
        root = layout.find_workspace()
    except CapsightError:
        root = None
    if root is None:
        config = config_from_presets([], overrides)
        report("This is no workspace, so only the machine is checked.")
    else:
        os.chdir(root)
        config = load_config(unchanged_params(root), overrides)
        report("Timing a few steps...")
    findings, needs = examine(root, config)
    findings = [own._replace(detail=without_secrets(own.detail)) for own in findings]
    if arguments.json:
        checks = [finding._asdict() for finding in findings]
        print(json.dumps({"checks": checks, "estimate": needs and needs._asdict()}, indent=2))
    else:
        print("\n".join(f"{own.status:8} {own.name:15} {own.detail}" for own in findings))
    if failed := [finding.name for finding in findings if finding.status == "error"]:
        raise CapsightError(f"A run would fail here: see {', '.join(failed)}.")
