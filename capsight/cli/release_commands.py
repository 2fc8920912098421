"""`capsight compare`, `promote`, `rollback` and `lineage`."""

from argparse import Namespace
from typing import Any

from capsight.api.session import Session
from capsight.api.workspace import Workspace
from capsight.cli.output import show
from capsight.errors import CapsightError, printable
from capsight.pipeline.provenance import PACKAGES_THAT_MATTER
from capsight.utils.terminal import report


def run_compare(arguments: Namespace) -> None:
    result = Session.here().compare(*arguments.runs, sweep=arguments.sweep, out=arguments.out)
    show(arguments, result.as_json(), result.table)
    report(f"Report: {arguments.out}")


def run_promote(arguments: Namespace) -> None:
    if arguments.force != (arguments.reason is not None):
        raise CapsightError("--force and --reason go together. Give both, or neither.")
    result = Workspace().promote(
        arguments.model, dry_run=arguments.dry_run, force_reason=arguments.reason
    )
    lines = [
        f"{'passed' if g['passed'] else 'FAILED'}  {g['gate']}: {g['finding']}"
        for g in result.gates
    ]
    lines += [] if result.refused else [f"{result.model}: {result.decision}."]
    show(arguments, result.as_json(), "\n".join(map(printable, lines)))
    if result.refused:
        failed = ", ".join(dict.fromkeys(g["gate"] for g in result.gates if not g["passed"]))
        remedy = "To overrule that, give --force --reason TEXT."
        remedy = "Register a whole one." if failed == "artifact" else remedy
        raise CapsightError(f"{result.model} is not promoted: it fails {failed}. {remedy}")


def run_rollback(arguments: Namespace) -> None:
    result = Session.here().rollback(arguments.name, reason=arguments.reason)
    summary = f"{result.model} is the champion again, in place of {result.previous}."
    show(arguments, result.as_json(), summary)


def run_lineage(arguments: Namespace) -> None:
    facts = Session.here().lineage(arguments.model, out=arguments.out).as_json()
    show(arguments, facts, _summary(facts))


def _summary(facts: dict[str, Any]) -> str:
    first = ("model", "run_id", "step", "repository", "commit", "uncommitted", "hardware")
    sections = {
        "Parameters": facts["parameters"],
        "Data, by DVC's hashes": facts["data"],
        "Packages (--json lists all)": {n: facts["packages"].get(n) for n in PACKAGES_THAT_MATTER},
        "Started from": facts["started_from"],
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
