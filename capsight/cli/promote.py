"""`capsight promote`."""

import json
import os
from argparse import Namespace

from capsight.errors import CapsightError, printable
from capsight.evaluation.context import EvalContext
from capsight.models.hardware import choose_hardware
from capsight.release.promotion import promote
from capsight.tracking.registry import CANDIDATE
from capsight.tracking.store import open_store
from capsight.utils.terminal import report
from capsight.workspace import paths as layout
from capsight.workspace.overrides import exclusive_run


def run(arguments: Namespace) -> None:
    if arguments.force != (arguments.reason is not None):
        raise CapsightError("--force and --reason go together. Give both, or neither.")
    root = layout.find_workspace()
    os.chdir(root)
    # Held, so that no other run's overrides or data are taken for the gates.
    with exclusive_run(root, {}, report) as config, open_store() as client:
        address = arguments.model or f"models:/{config.registry.name}@{CANDIDATE}"
        context = EvalContext(
            config.runtime, choose_hardware(config.runtime.device), layout.CACHE, report
        )
        outcome = promote(client, address, config, context, arguments.dry_run, arguments.reason)

    if arguments.json:
        print(json.dumps(outcome, indent=2))
    for gate in () if arguments.json else outcome["gates"]:
        print(
            printable(
                f"{'passed' if gate['passed'] else 'FAILED'}  {gate['gate']}: {gate['finding']}"
            )
        )
    if outcome["decision"].endswith("refused"):
        failed = ", ".join(dict.fromkeys(g["gate"] for g in outcome["gates"] if not g["passed"]))
        remedy = (
            "Register a whole one."
            if failed == "artifact"
            else "To overrule that, give --force --reason TEXT."
        )
        raise CapsightError(f"{outcome['model']} is not promoted: it fails {failed}. {remedy}")
    if not arguments.json:
        print(f"{outcome['model']}: {outcome['decision']}.")
